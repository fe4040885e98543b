package devicetest

import (
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// coding is a form of [device.QuantizedWeight]. The zero value stands for floats.
type coding struct {
	// groupSize is zero for one group in a row.
	bits, groupSize int
	hasOffsets      bool
}

func (c coding) String() string {
	text := fmt.Sprintf("%d bits in %ds", c.bits, c.groupSize)
	if c.groupSize == 0 {
		text = fmt.Sprintf("%d bits by row", c.bits)
	}
	if c.hasOffsets {
		text += " with offsets"
	}
	return text
}

func weightOnlyChecks() (checks []check) {
	for _, c := range []coding{
		{4, 32, false}, {4, 128, true}, {4, 0, true}, {8, 0, false}, {8, 32, true}, {2, 16, true}, {3, 32, false}, {5, 32, true}, {6, 16, false},
	} {
		checks = append(checks, check{"Linear, " + c.String(), 6, func(t *trial) { checkCoded(t, false, c) }})
	}
	return append(checks,
		check{"Linear, joined parts of 4 and 8 bits", 6, func(t *trial) { checkCoded(t, false, coding{4, 32, true}, coding{8, 32, false}) }},
		check{"Linear, split parts of 4 bits and floats", 6, func(t *trial) { checkCoded(t, true, coding{4, 64, false}, coding{}, coding{4, 32, true}) }},
		check{"Embed, 4 bits", 2, checkCodedEmbed})
}

func weightOnlyExpertChecks() (checks []check) {
	for _, c := range []coding{{4, 32, false}, {4, 32, true}, {4, 0, true}, {8, 0, false}} {
		checks = append(checks, check{"Experts, " + c.String(), 12, mixture{routing: softmaxRouting(true, 1), coding: c}.check})
	}
	return append(checks, check{
		"Experts, biased shares of 4 bits", 12, mixture{routing: softmaxRouting(true, 1), coding: coding{4, 32, false}, biased: true, held: 8}.check,
	})
}

// coded returns random weights that keep the size of their input, and their values. The
// device's type holds the scales and offsets exactly. One group is its offset alone.
func (t *trial) coded(rows, cols int, c coding) (device.LinearPart, []float32) {
	if c.bits == 0 {
		values := t.weights(rows, cols)
		return device.LinearPart{Weight: array(cols, values)}, values
	}
	q := &device.QuantizedWeight{Bits: c.bits, GroupSize: c.groupSize, HasOffsets: c.hasOffsets, Rows: rows, Cols: cols}
	if c.groupSize == 0 {
		q.GroupSize = cols
	}
	deviation, levels, groups := 1/math.Sqrt(float64(cols)), 1<<c.bits, q.Groups()
	allCodes, allScales, allOffsets := make([]int8, rows*cols), t.normal(rows*groups, 3*deviation/float64(levels)), t.normal(rows*groups, deviation/2)
	if allScales[1] = 0; !c.hasOffsets {
		clear(allOffsets)
	}
	values := make([]float32, rows*cols)
	for i := range values {
		allCodes[i] = int8(t.rng.IntN(levels) - levels/2)
		values[i] = float32(allCodes[i])*allScales[i/q.GroupSize] + allOffsets[i/q.GroupSize]
	}
	q.ReadRow = func(row int, codes []int8, scales, offsets []float32) {
		copy(codes, allCodes[row*cols:][:cols])
		copy(scales, allScales[row*groups:][:groups])
		if c.hasOffsets {
			copy(offsets, allOffsets[row*groups:][:groups])
		}
	}
	return device.LinearPart{Quantized: q}, values
}

// outline returns the parts as a device is asked about them: with nothing to read.
func outline(parts ...device.LinearPart) []device.LinearPart {
	parts = slices.Clone(parts)
	for i, p := range parts {
		if parts[i].Weight.Data = nil; p.Quantized != nil {
			q := *p.Quantized
			q.ReadRow, parts[i].Quantized = nil, &q
		}
	}
	return parts
}

// takes reports whether the device takes the layer, and skips the check if not.
func (t *trial) takes(spec device.LinearSpec) bool {
	if spec.Parts = outline(spec.Parts...); !t.Device.(device.WeightOnly).TakesQuantized(spec) {
		return t.ok(errSkipped)
	}
	return true
}

// takesExperts is takes for a layer of such experts, which the fallback makes linear layers of.
func (t *trial) takesExperts(e device.Expert) bool {
	parts := outline(e.Gate, e.Up, e.Down)
	if _, ok := t.Device.(device.MoE); !ok {
		return t.takes(device.LinearSpec{Parts: parts[:2]}) && t.takes(device.LinearSpec{Parts: parts[2:]})
	}
	return t.Device.(device.WeightOnly).TakesQuantizedExperts(device.Expert{Gate: parts[0], Up: parts[1], Down: parts[2]}) || t.ok(errSkipped)
}

// checkCoded has a part in each form, and gives only the last a bias. A device that rounds
// its inputs to 8 bits, in runs of 16 or more, loses nothing of these.
func checkCoded(t *trial, split bool, forms ...coding) {
	x, spec := t.integers(height*width, math.MaxInt8), device.LinearSpec{Split: split}
	for i := range x {
		if i%16 == 0 {
			x[i] = float32(math.Copysign(math.MaxInt8, float64(x[i])))
		}
		x[i] /= 64
	}
	var want [][]float32
	var weights, biases []float32
	for i, c := range forms {
		rows := 136 - 56*i
		part, values := t.coded(rows, width, c)
		bias := make([]float32, rows)
		if i == len(forms)-1 {
			bias = t.random(rows)
			part.Bias = array(rows, bias)
		}
		spec.Parts, want = append(spec.Parts, part), append(want, project(x, values, bias, width))
		weights, biases = append(weights, values...), append(biases, bias...)
	}
	if !split {
		want = [][]float32{project(x, weights, biases, width)}
	}
	if t.takes(spec) {
		t.multiply(x, t.linear(spec), want...)
	}
}

func checkCodedEmbed(t *trial) {
	part, values := t.coded(7, width, coding{4, 32, true})
	if spec := (device.LinearSpec{Parts: []device.LinearPart{part}, Embedding: true}); t.takes(spec) {
		table, out, tokens := t.linear(spec), t.empty(3, width), t.indices(t.Indices, 6, 0, 3)
		t.enqueue(func() { t.Device.Embed(out, table, tokens) })
		t.expect(rowsOf(values, width, 6, 0, 3), out)
	}
}

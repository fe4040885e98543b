package plain

import (
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

// linear is the device's [device.Linear].
type linear struct {
	parts      []part
	firstToken int
}

// part is one weight matrix. An int8 one has its scales multiplied in, and its offsets in the bias.
type part struct {
	weight, bias []float32
	int8         bool
	input        device.StaticInput
}

// NewLinear implements [device.Allocator].
func (Device) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	l := linear{firstToken: spec.Vocab.First}
	for _, given := range spec.Parts {
		p := part{weight: given.Weight.Float32s(), bias: make([]float32, given.Weight.Rows)}
		if w := given.Int8; w != nil {
			p = part{bias: make([]float32, w.Rows), int8: true, input: w.Input}
			for i, code := range w.Data {
				p.weight = append(p.weight, float32(int8(code))*w.Scales[i/w.Cols])
			}
			for i, offset := range w.Offsets {
				p.bias[i] = float32(offset) * w.Scales[i]
			}
		}
		copy(p.bias, given.Bias.Float32s())
		l.parts = append(l.parts, p)
	}
	return l, nil
}

// NewInt8Linear implements [device.W8A8].
func (d Device) NewInt8Linear(spec device.LinearSpec) (device.Linear, error) {
	return d.NewLinear(spec)
}

// Embed implements [device.Operators].
func (Device) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	l := table.(linear)
	clear(Values(out))
	for i, token := range Values(tokens) {
		if row := int(token) - l.firstToken; row >= 0 && row < len(l.parts[0].bias) {
			copy(Row(out, i), l.parts[0].weight[row*out.Cols:])
		}
	}
}

// Linear implements [device.Operators].
func (Device) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	for i := range x.Rows {
		var results []float32
		for _, p := range w.(linear).parts {
			results = p.multiply(results, p.rounded(Row(x, i)))
		}
		for _, t := range out {
			results = results[copy(Row(t, i), results):]
		}
	}
}

// multiply is nearly all of the work, which the race detector would slow tenfold.
//
//go:norace
func (p part) multiply(results, x []float32) []float32 {
	for n, sum := range p.bias {
		for j, w := range p.weight[n*len(x):][:len(x)] {
			sum += w * x[j]
		}
		results = append(results, sum)
	}
	return results
}

// rounded returns the input that the part multiplies.
func (p part) rounded(x []float32) []float32 {
	if !p.int8 {
		return x
	}
	step := float32(math.SmallestNonzeroFloat32)
	for _, v := range x {
		step = max(step, v/127, -v/127)
	}
	q := make([]float32, len(x))
	for j, v := range x {
		if p.input.Scale == 0 {
			q[j] = step * float32(math.RoundToEven(float64(v/step)))
		} else {
			q[j] = min(max(float32(math.RoundToEven(float64(v/p.input.Scale)))+float32(p.input.ZeroPoint), -128), 127)
		}
	}
	return q
}

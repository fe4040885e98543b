package devicetest

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

const int8Outputs = 48

func int8Checks() []check {
	return []check{
		{"Linear, static W8A8", 4, checkStaticInt8},
		{"Linear, dynamic W8A8", 4, func(t *trial) { checkDynamicInt8(t, 8) }},
		{"Linear, dynamic W4A8", 4, func(t *trial) { checkDynamicInt8(t, 4) }},
		{"AddBias", 2, checkAddBias},
	}
}

// integers returns n whole numbers from -most to most.
func (t *trial) integers(n, most int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(t.rng.IntN(2*most+1) - most)
	}
	return values
}

// int8Weight returns random weights of 8 or 4 bits, and the same with their scales
// applied, which then have about that standard deviation.
func (t *trial) int8Weight(rows, cols, bits int, deviation float64) (w *device.Int8Weight, scaled []float32) {
	w = &device.Int8Weight{Rows: rows, Cols: cols, Bits: bits % 8}
	codes := 1 << bits
	for range rows {
		scale := float32((2.5 + 2*t.rng.Float64()) * deviation / float64(codes))
		w.Scales = append(w.Scales, scale)
		for range cols {
			code := t.rng.IntN(codes) - codes/2
			w.Data, scaled = append(w.Data, byte(code)), append(scaled, float32(code)*scale)
		}
	}
	return w, scaled
}

func (t *trial) int8Linear(part device.LinearPart) device.Linear {
	w, err := t.Device.(device.W8A8).NewInt8Linear(device.LinearSpec{Parts: []device.LinearPart{part}})
	t.ok(err)
	return w
}

// checkStaticInt8 keeps its inputs off the ties, where devices may round either way.
// Some saturate.
func checkStaticInt8(t *trial) {
	w, scaled := t.int8Weight(int8Outputs, width, 8, 0x1p-9)
	w.Input = device.StaticInput{Scale: 0.25, ZeroPoint: -90}
	x, rounded, bias := t.integers(height*width, 60), make([]float32, height*width), t.integers(int8Outputs, 1<<14)
	for i, v := range x {
		x[i], rounded[i] = (v+0.25*float32(i%3-1))*w.Input.Scale, max(v+float32(w.Input.ZeroPoint), math.MinInt8)
	}
	for i, offset := range bias {
		w.Offsets, bias[i] = append(w.Offsets, int32(offset)), offset*w.Scales[i]
	}
	t.multiply(x, t.int8Linear(device.LinearPart{Int8: w}), project(rounded, scaled, bias, width))
}

// checkDynamicInt8 gives each row a scale that loses nothing. The last is all zeros.
func checkDynamicInt8(t *trial, bits int) {
	w, scaled := t.int8Weight(int8Outputs, width, bits, 0x1p-10)
	x, bias := t.integers(height*width, math.MaxInt8), t.random(int8Outputs)
	for i, scale := range [height]float32{1, 0.5, -0.25, 4, 0} {
		row := x[i*width:][:width]
		row[i] = math.MaxInt8
		for j := range row {
			row[j] *= scale
		}
	}
	t.multiply(x, t.int8Linear(device.LinearPart{Int8: w, Bias: array(int8Outputs, bias)}), project(x, scaled, bias, width))
}

func checkAddBias(t *trial) {
	x, bias := t.random(height*width), t.random(width)
	sum, addend := t.upload(width, x), t.whole(width, bias)
	t.enqueue(func() { t.Device.(device.W8A8).AddBias(sum, addend) })
	for i := range x {
		x[i] += bias[i%width]
	}
	t.expect(x, sum)
}

// roundedToInt8 returns what dynamic quantization leaves of a row.
func roundedToInt8(row []float32) (out []float32) {
	step := float64(max(slices.Max(row), -slices.Min(row))) / math.MaxInt8
	for _, v := range row {
		out = append(out, float32(step*math.RoundToEven(float64(v)/step)))
	}
	return out
}

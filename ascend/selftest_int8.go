//go:build linux && cgo

package ascend

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

const int8Outputs = 48

// integers returns n whole numbers from -most to most.
func (t *trial) integers(n, most int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(t.rng.IntN(2*most+1) - most)
	}
	return values
}

// int8Weight returns random weights, and the same with their scales applied.
func (t *trial) int8Weight() (w *device.Int8Weight, scaled []float32) {
	w = &device.Int8Weight{Rows: int8Outputs, Cols: checkCols}
	for row := range slices.Chunk(t.integers(int8Outputs*checkCols, math.MaxInt8), checkCols) {
		scale := (1 + t.rng.Float32()) * 0x1p-14
		w.Scales = append(w.Scales, scale)
		for _, v := range row {
			w.Data, scaled = append(w.Data, byte(int8(v))), append(scaled, v*scale)
		}
	}
	return w, scaled
}

func (t *trial) multiply(x []float32, part device.LinearPart) []float32 {
	out := t.empty(checkRows, int8Outputs)
	w, err := t.dev.NewInt8Linear(device.LinearSpec{Parts: []device.LinearPart{part}})
	if t.note(err); err == nil {
		t.dev.Linear([]device.Tensor{out}, t.upload(checkCols, x), w)
	}
	return t.read(out)
}

// checkStaticInt8 keeps its inputs off the ties, where cards may round either way.
// Some saturate.
func checkStaticInt8(t *trial) {
	w, scaled := t.int8Weight()
	w.Input = device.StaticInput{Scale: 0.25, ZeroPoint: -90}
	x, rounded, bias := t.integers(checkRows*checkCols, 60), make([]float32, checkRows*checkCols), t.integers(int8Outputs, 1<<14)
	for i, v := range x {
		x[i], rounded[i] = (v+0.25*float32(i%3-1))*w.Input.Scale, max(v+float32(w.Input.ZeroPoint), math.MinInt8)
	}
	for i, offset := range bias {
		w.Offsets, bias[i] = append(w.Offsets, int32(offset)), offset*w.Scales[i]
	}
	t.compare(project(rounded, scaled, bias, checkCols), t.multiply(x, device.LinearPart{Int8: w}))
}

// checkDynamicInt8 gives each row a scale that loses nothing. The last is all zeros.
func checkDynamicInt8(t *trial) {
	w, scaled := t.int8Weight()
	x, bias := t.integers(checkRows*checkCols, math.MaxInt8), t.random(int8Outputs)
	for i, scale := range [checkRows]float32{1, 0.5, -0.25, 4, 0} {
		row := x[i*checkCols:][:checkCols]
		row[i] = math.MaxInt8
		for j := range row {
			row[j] *= scale
		}
	}
	t.compare(project(x, scaled, bias, checkCols), t.multiply(x, device.LinearPart{Int8: w, Bias: array(int8Outputs, bias)}))
}

func checkAddBias(t *trial) {
	x, bias := t.random(checkRows*checkCols), t.random(checkCols)
	sum := t.upload(checkCols, x)
	t.dev.AddBias(sum, t.upload(checkCols, bias))
	for i := range x {
		x[i] += bias[i%checkCols]
	}
	t.compare(x, t.read(sum))
}

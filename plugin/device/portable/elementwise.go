package portable

import (
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

// Combine implements [device.Elementwise].
func (f *Fallback) Combine(out, x, y device.Tensor, a, b float32) {
	values := f.read(&f.x, x)
	for i := range values {
		values[i] *= a
	}
	if y.Rows > 0 {
		for i, v := range f.read(&f.y, y) {
			values[i] += float32(b * v) // The conversion forbids a fused multiply-add.
		}
	}
	f.dev.Write(out, values)
}

// SigmoidGate implements [device.Elementwise].
func (f *Fallback) SigmoidGate(out, x, gate device.Tensor) {
	values, perGate := f.read(&f.x, x), x.Cols/gate.Cols
	for i, logit := range f.read(&f.y, gate) {
		factor := sigmoid(logit)
		for j := i * perGate; j < (i+1)*perGate; j++ {
			values[j] *= factor
		}
	}
	f.dev.Write(out, values)
}

// SliceColumns implements [device.Elementwise].
func (f *Fallback) SliceColumns(out, x device.Tensor, first int) {
	values, slice := f.read(&f.x, x), resize(&f.out, out.Len())
	for row := range out.Rows {
		copy(slice[row*out.Cols:][:out.Cols], values[row*x.Cols+first:])
	}
	f.dev.Write(out, slice)
}

func sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

package portable

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// GeGLU implements [device.Activations].
func (f *Fallback) GeGLU(out, x device.Tensor) {
	f.glu(out, x, func(gate, up float32) float32 { return tanhGELU(gate) * up })
}

// clippedSwiGLU is the activation that a [device.Clipping] describes.
func (f *Fallback) clippedSwiGLU(out, x device.Tensor, c device.Clipping) {
	f.glu(out, x, func(gate, up float32) float32 {
		gate, up = min(gate, c.Limit), min(max(up, -c.Limit), c.Limit)
		return gate * sigmoid(c.Alpha*gate) * (up + 1)
	})
}

// glu joins the two halves of each row of x.
func (f *Fallback) glu(out, x device.Tensor, join func(gate, up float32) float32) {
	values := f.read(&f.y, x)
	// Each result lands at or before its own gate, so no input is overwritten early.
	for i := range out.Len() {
		at := i/out.Cols*x.Cols + i%out.Cols
		values[i] = join(values[at], values[at+out.Cols])
	}
	f.dev.Write(out, values[:out.Len()])
}

// SiLUGate implements [device.Activations].
func (f *Fallback) SiLUGate(out, x, gate device.Tensor) {
	values := f.read(&f.x, x)
	for i, g := range f.read(&f.y, gate) {
		values[i] *= g * sigmoid(g)
	}
	f.dev.Write(out, values)
}

// LayerNorm implements [device.Activations].
func (f *Fallback) LayerNorm(out, x, weight, bias device.Tensor, eps float32) {
	values, weights, biases := f.read(&f.x, x), f.read(&f.y, weight), f.read(&f.out, bias)
	for row := range slices.Chunk(values, x.Cols) {
		var mean, variance float64
		for _, v := range row {
			mean += float64(v) / float64(len(row))
		}
		for _, v := range row {
			variance += (float64(v) - mean) * (float64(v) - mean) / float64(len(row))
		}
		for j, v := range row {
			row[j] = float32((float64(v)-mean)/math.Sqrt(variance+float64(eps))*float64(weights[j]) + float64(biases[j]))
		}
	}
	f.dev.Write(out, values)
}

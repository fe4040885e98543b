package devicetest

import (
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

func activationChecks() []check {
	return []check{
		{"GeGLU", 4, func(t *trial) { checkGeGLU(t, width) }},
		{"GeGLU, unaligned rows", 4, func(t *trial) { checkGeGLU(t, 21) }},
		{"SiLUGate", 4, checkSiLUGate},
		{"LayerNorm", 4, checkLayerNorm},
	}
}

func checkGeGLU(t *trial, cols int) {
	ops, x := optional[device.Activations](t), t.random(height*2*cols)
	out, input := t.empty(height, cols), t.upload(2*cols, x)
	t.enqueue(func() { ops.GeGLU(out, input) })
	t.expect(glu(x, cols, func(gate, up float32) float32 { return tanhGELU(gate) * up }), out)
}

func checkSiLUGate(t *trial) {
	ops, x, gates := optional[device.Activations](t), t.random(height*width), t.random(height*width)
	out, input, gate := t.empty(height, width), t.upload(width, x), t.upload(width, gates)
	t.enqueue(func() { ops.SiLUGate(out, input, gate) })
	t.expect(x, input)
	t.expect(gates, gate)
	t.expect(swiGLU(slices.Concat(gates, x), len(x)), out)
}

// checkLayerNorm gives each row a mean of its own.
func checkLayerNorm(t *trial) {
	ops, x, weight, bias := optional[device.Activations](t), t.random(height*width), t.random(width), t.random(width)
	for i := range x {
		x[i] += float32(i/width-height/2) / 2
	}
	x = device.NewArray(t.DType, width, x).Float32s()
	out, input, scale, shift := t.empty(height, width), t.upload(width, x), t.whole(width, weight), t.whole(width, bias)
	t.enqueue(func() { ops.LayerNorm(out, input, scale, shift, epsilon) })
	for row := range slices.Chunk(x, width) {
		var mean float64
		for _, v := range row {
			mean += float64(v) / width
		}
		for i := range row {
			row[i] -= float32(mean)
		}
	}
	want := rmsNorm(x, weight)
	for i := range want {
		want[i] += bias[i%width]
	}
	t.expect(want, out)
}

package devicetest

import (
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

func elementwiseChecks() []check {
	return []check{
		{"Combine", 4, func(t *trial) { checkCombine(t, 0.75, -0.22, true) }},
		{"Combine, a is 1", 4, func(t *trial) { checkCombine(t, 1, 0.22, true) }},
		{"Combine, b is 1", 4, func(t *trial) { checkCombine(t, 0.22, 1, true) }},
		{"Combine, without y", 2, func(t *trial) { checkCombine(t, 12, 3, false) }},
		{"SigmoidGate", 4, func(t *trial) { checkSigmoidGate(t, width) }},
		{"SigmoidGate, one gate a row", 4, func(t *trial) { checkSigmoidGate(t, 1) }},
		{"SliceColumns", 0, checkSliceColumns},
	}
}

func checkCombine(t *trial, a, b float32, withY bool) {
	ops, x, y := optional[device.Elementwise](t), t.random(height*width), make([]float32, height*width)
	out, first, second := t.empty(height, width), t.upload(width, x), device.Tensor{}
	if withY {
		y = t.random(height * width)
		second = t.upload(width, y)
	}
	t.enqueue(func() { ops.Combine(out, first, second, a, b) })
	t.expect(x, first)
	for i := range x {
		x[i] = a*x[i] + b*y[i]
	}
	t.expect(x, out)
}

func checkSigmoidGate(t *trial, gateCols int) {
	ops, x, logits := optional[device.Elementwise](t), t.random(height*width), t.random(height*gateCols)
	out, input, gate := t.empty(height, width), t.upload(width, x), t.upload(gateCols, logits)
	t.enqueue(func() { ops.SigmoidGate(out, input, gate) })
	t.expect(logits, gate)
	for i := range x {
		x[i] *= sigmoid(logits[i*gateCols/width])
	}
	t.expect(x, out)
}

func checkSliceColumns(t *trial) {
	const first, cols = 67, 96
	ops, x := optional[device.Elementwise](t), t.random(height*width)
	out, input := t.empty(height, cols), t.upload(width, x)
	t.enqueue(func() { ops.SliceColumns(out, input, first) })
	var want []float32
	for row := range slices.Chunk(x, width) {
		want = append(want, row[first:][:cols]...)
	}
	t.expect(want, out)
}

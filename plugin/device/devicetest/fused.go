package devicetest

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

const stridedHead = 64

// stridedChecks compare an operator on some columns of a tensor with the same on a
// dense copy, which has a check of its own.
func stridedChecks() []check {
	strided := func(name string, operator func(t *trial, out, x device.Tensor) func()) check {
		return check{name + ", strided", 2, func(t *trial) { checkStrided(t, operator) }}
	}
	return []check{
		strided("RoPE", func(t *trial, out, x device.Tensor) func() {
			stage := t.Positions
			if stage == nil {
				stage = t.Indices
			}
			positions, table := t.indices(stage, 4, 0, 2, 3, 1), t.whole(stridedHead, ramp(height*stridedHead))
			keys := t.empty(height, width)
			return func() { t.Device.RoPE(out, keys, x, x, positions, table) }
		}),
		strided("RMSNorm", func(t *trial, out, x device.Tensor) func() {
			weight := t.whole(stridedHead, ramp(stridedHead))
			if x.Stride == 0 {
				x = x.Reshape(stridedHead)
			}
			return func() { t.Device.RMSNorm(out.Reshape(stridedHead), x, weight, 1e-6) }
		}),
		strided("Gather", func(t *trial, out, x device.Tensor) func() {
			rows := t.indices(t.Indices, 4, 0, 2, 2, 1)
			return func() { t.Device.Gather(out, x, rows) }
		}),
		strided("SigmoidGate", func(t *trial, out, gate device.Tensor) func() {
			x, ops := t.upload(width, ramp(height*width)), optional[device.Elementwise](t)
			return func() { ops.SigmoidGate(out, x, gate) }
		}),
	}
}

// ramp returns values from -1 to 1 that every type holds exactly.
func ramp(n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(i%33-16) / 16
	}
	return values
}

func checkStrided(t *trial, operator func(t *trial, out, x device.Tensor) func()) {
	part := device.LinearPart{Weight: array(width, t.weights(stridedHead, width))}
	if !t.Device.(device.Joiner).Joins(device.LinearSpec{Parts: []device.LinearPart{part, part}, Split: true}) {
		t.ok(errSkipped)
		return
	}
	const cols, first = width + 3*stridedHead, 2 * stridedHead
	values := t.random(height * cols)
	var own []float32
	for row := range slices.Chunk(values, cols) {
		own = append(own, row[first:][:width]...)
	}
	x, got, want := t.upload(cols, values).Columns(first, width), t.empty(height, width), t.empty(height, width)
	t.expect(own, x)
	t.enqueue(operator(t, want, t.upload(width, own)))
	t.enqueue(operator(t, got, x))
	t.expect(slices.Clone(t.read(want)), got)
}

func fusedNormChecks() []check {
	return []check{
		{"AddRMSNormLinear, static W8A8", 0, func(t *trial) { checkFusedNorm(t, device.StaticInput{Scale: 0x1p-5, ZeroPoint: -20}) }},
		{"AddRMSNormLinear, dynamic W8A8", 0, func(t *trial) { checkFusedNorm(t, device.StaticInput{}) }},
	}
}

func checkFusedNorm(t *trial, input device.StaticInput) {
	// A device may round the norm before it quantizes it, which moves some inputs by a step.
	t.result.Bound = 0.06
	w, scaled := t.int8Weight(int8Outputs, width, 8, 1/math.Sqrt(width))
	if w.Input = input; input.Scale > 0 {
		w.Offsets = make([]int32, int8Outputs)
		for i := range scaled {
			w.Offsets[i/width] -= int32(int8(w.Data[i])) * int32(input.ZeroPoint)
		}
		for i := range w.Scales {
			w.Scales[i] *= input.Scale
		}
	}
	fuser, layer := t.Device.(device.NormFuser), t.int8Linear(device.LinearPart{Int8: w})
	if t.result.Err != nil {
		return
	}
	if fused, err := fuser.FuseNorm(layer); t.ok(err) && !fused {
		t.ok(errSkipped)
	}
	const eps = 0.5
	x, residual, weight := t.integers(height*width, 2), t.integers(height*width, 1), ramp(width)
	out, sum := t.empty(height, int8Outputs), t.empty(height, width)
	a, b, gamma := t.upload(width, x), t.upload(width, residual), t.whole(width, weight)
	t.enqueue(func() { fuser.AddRMSNormLinear([]device.Tensor{out}, sum, a, b, gamma, eps, layer) })
	for i := range x {
		x[i] += residual[i]
	}
	t.expect(x, sum)
	for row := range slices.Chunk(x, width) {
		var squares float64
		for _, v := range row {
			squares += float64(v * v)
		}
		for i := range row {
			row[i] *= weight[i] / float32(math.Sqrt(squares/width+eps))
		}
	}
	t.expect(project(x, scaled, nil, width), out)
}

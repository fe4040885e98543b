package devicetest

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// Most inputs have this shape.
const height, width = 5, 256

func requiredChecks() []check {
	return []check{
		{"Embed", 0, checkEmbed},
		{"Gather", 0, checkGather},
		{"Linear", 2, checkLinear},
		{"Linear, joined parts with a bias", 4, func(t *trial) { checkParts(t, false) }},
		{"Linear, split parts with a bias", 4, func(t *trial) { checkParts(t, true) }},
		{"RMSNorm", 4, checkRMSNorm},
		{"AddRMSNorm", 4, checkAddRMSNorm},
		{"RoPE, head size 64", 4, func(t *trial) { checkRoPE(t, 4, 2, 64) }},
		{"RoPE, head size 128", 4, func(t *trial) { checkRoPE(t, 4, 2, 128) }},
		{"RoPE, 64 heads", 4, func(t *trial) { checkRoPE(t, 64, 8, 128) }},
		{"RoPE, 45 heads to one", 4, func(t *trial) { checkRoPE(t, 45, 1, 128) }},
		{"SwiGLU", 4, func(t *trial) { checkSwiGLU(t, width) }},
		{"SwiGLU, unaligned rows", 4, func(t *trial) { checkSwiGLU(t, 21) }},
	}
}

func rowsOf(values []float32, cols int, rows ...int) (out []float32) {
	for _, row := range rows {
		out = append(out, values[row*cols:][:cols]...)
	}
	return out
}

func checkEmbed(t *trial) {
	values, out, tokens := t.random(7*width), t.empty(3, width), t.indices(t.Indices, 6, 0, 3)
	table := t.linear(device.LinearSpec{Parts: []device.LinearPart{{Weight: array(width, values)}}, Embedding: true})
	t.enqueue(func() { t.Device.Embed(out, table, tokens) })
	t.expect(rowsOf(values, width, 6, 0, 3), out)
}

func checkGather(t *trial) {
	values := t.random(7 * width)
	out, x, rows := t.empty(3, width), t.upload(width, values), t.indices(t.Indices, 2, 6, 2)
	t.enqueue(func() { t.Device.Gather(out, x, rows) })
	t.expect(rowsOf(values, width, 2, 6, 2), out)
}

// project returns x·weightᵀ + bias. The bias may be nil.
func project(x, weight, bias []float32, cols int) (out []float32) {
	for row := range slices.Chunk(x, cols) {
		for n := range len(weight) / cols {
			var sum float64
			if bias != nil {
				sum = float64(bias[n])
			}
			for k, w := range weight[n*cols:][:cols] {
				sum += float64(row[k]) * float64(w)
			}
			out = append(out, float32(sum))
		}
	}
	return out
}

// multiply compares a layer's outputs for x with want, which has a slice for each.
func (t *trial) multiply(x []float32, w device.Linear, want ...[]float32) {
	input := t.upload(width, x)
	var out []device.Tensor
	for _, values := range want {
		out = append(out, t.empty(height, len(values)/height))
	}
	t.enqueue(func() { t.Device.Linear(out, input, w) })
	for i, values := range want {
		t.expect(values, out[i])
	}
}

func checkLinear(t *trial) {
	x, weight := t.random(height*width), t.weights(48, width)
	t.multiply(x, t.linear(device.LinearSpec{Parts: []device.LinearPart{{Weight: array(width, weight)}}}), project(x, weight, nil, width))
}

// checkParts gives only the second part a bias.
func checkParts(t *trial, split bool) {
	x, first, second, bias := t.random(height*width), t.weights(7, width), t.weights(16, width), t.random(16)
	w := t.linear(device.LinearSpec{Split: split, Parts: []device.LinearPart{
		{Weight: array(width, first)}, {Weight: array(width, second), Bias: array(16, bias)},
	}})
	if split {
		t.multiply(x, w, project(x, first, nil, width), project(x, second, bias, width))
	} else {
		t.multiply(x, w, project(x, slices.Concat(first, second), append(make([]float32, 7), bias...), width))
	}
}

// epsilon is large enough to show in the results.
const epsilon = 0.5

func checkRMSNorm(t *trial) {
	x, weight := t.random(height*width), t.random(width)
	out, input, scale := t.empty(height, width), t.upload(width, x), t.whole(width, weight)
	t.enqueue(func() { t.Device.RMSNorm(out, input, scale, epsilon) })
	t.expect(rmsNorm(x, weight), out)
}

func checkAddRMSNorm(t *trial) {
	x, residual, weight := t.random(height*width), t.random(height*width), t.random(width)
	out, sum := t.empty(height, width), t.empty(height, width)
	input, addend, scale := t.upload(width, x), t.upload(width, residual), t.whole(width, weight)
	t.enqueue(func() { t.Device.AddRMSNorm(out, sum, input, addend, scale, epsilon) })
	for i := range x {
		x[i] += residual[i]
	}
	t.expect(x, sum)
	t.expect(rmsNorm(x, weight), out)
}

func rmsNorm(x, weight []float32) (out []float32) {
	for row := range slices.Chunk(x, len(weight)) {
		squares := 0.0
		for _, v := range row {
			squares += float64(v * v)
		}
		for i, v := range row {
			out = append(out, v*weight[i]/float32(math.Sqrt(squares/float64(len(row))+epsilon)))
		}
	}
	return out
}

func checkRoPE(t *trial, qHeads, kHeads, size int) {
	positions, half := []int32{4, 0, 9}, size/2
	table, q, k := t.random(10*size), t.random(3*qHeads*size), t.random(3*kHeads*size)
	rotate := func(x []float32, heads int) []float32 {
		out := make([]float32, len(x))
		for head := range len(x) / size {
			angles := table[int(positions[head/heads])*size:]
			for j := range half {
				at, cos, sin := head*size+j, angles[j], angles[half+j]
				out[at], out[at+half] = x[at]*cos-x[at+half]*sin, x[at+half]*cos+x[at]*sin
			}
		}
		return out
	}
	stage := t.Positions
	if stage == nil {
		stage = t.Indices
	}
	qOut, kOut := t.empty(3, qHeads*size), t.empty(3, kHeads*size)
	qIn, kIn, at, angles := t.upload(qHeads*size, q), t.upload(kHeads*size, k), t.indices(stage, positions...), t.whole(size, table)
	t.enqueue(func() { t.Device.RoPE(qOut, kOut, qIn, kIn, at, angles) })
	t.expect(rotate(q, qHeads), qOut)
	t.expect(rotate(k, kHeads), kOut)
}

func checkSwiGLU(t *trial, cols int) {
	x := t.random(height * 2 * cols)
	out, input := t.empty(height, cols), t.upload(2*cols, x)
	t.enqueue(func() { t.Device.SwiGLU(out, input) })
	t.expect(swiGLU(x, cols), out)
}

func swiGLU(x []float32, cols int) []float32 {
	return glu(x, cols, func(gate, up float32) float32 { return gate * sigmoid(gate) * up })
}

// glu joins the two halves of each row of x.
func glu(x []float32, cols int, join func(gate, up float32) float32) (out []float32) {
	for row := range slices.Chunk(x, 2*cols) {
		for i, gate := range row[:cols] {
			out = append(out, join(gate, row[cols+i]))
		}
	}
	return out
}

func sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

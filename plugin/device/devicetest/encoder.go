package devicetest

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

func encoderChecks() []check {
	return []check{
		{"GELU", 4, func(t *trial) { checkGELU(t, false) }},
		{"GELU, approximate", 4, func(t *trial) { checkGELU(t, true) }},
		{"AttendBidirectional, one sequence", 4, func(t *trial) { checkBidirectional(t, 1, 128, 131) }},
		{"AttendBidirectional, packed sequences", 4, func(t *trial) { checkBidirectional(t, 3, 64, 1, 38, 43, 107, 109) }},
	}
}

// checkGELU also looks closely at inputs around -3. The two forms differ by 4e-4 there,
// and nowhere by enough to exceed a 16-bit type's bound.
func checkGELU(t *trial, approximate bool) {
	const tailError = 1e-4
	tail := []float32{-2.5, -2.75, -3, -3.25}
	ops, x := optional[device.Encoder](t), slices.Concat(tail, t.normal(height*width-len(tail), 2))
	out, input := t.empty(height, width), t.upload(width, x)
	t.eagerly(func() { ops.GELU(out, input, approximate) })
	t.expect(x, input)
	for i, v := range x {
		if approximate {
			x[i] = tanhGELU(v)
		} else {
			x[i] = v * float32(1+math.Erf(float64(v)/math.Sqrt2)) / 2
		}
	}
	got := t.read(out)
	for i := range min(len(tail), len(got)) {
		zoom := float32(max(1, t.result.Bound/tailError))
		x[i], got[i] = zoom*x[i], zoom*got[i]
	}
	t.compare(x, got)
}

func tanhGELU(x float32) float32 {
	return x * sigmoid(2*math.Sqrt2/math.SqrtPi*(x+0.044715*x*x*x))
}

// checkBidirectional has a larger scale than 1/sqrt(size), as a padded head has. That
// also keeps the weights far from even. A shorter call comes first, with other ends.
func checkBidirectional(t *trial, heads, size int, ends ...int32) {
	rows, cols, scale := int(ends[len(ends)-1]), heads*size, 1.5/math.Sqrt(float64(size))
	ops, q, k, v := optional[device.Encoder](t), t.random(rows*cols), t.random(rows*cols), t.random(rows*cols)
	a, err := ops.NewBidirectional(device.BidirectionalSpec{Heads: heads, HeadSize: size, Scale: float32(scale), MaxTokens: rows})
	t.ok(err)
	queries, keys, values := t.upload(cols, q), t.upload(cols, k), t.upload(cols, v)
	calls := [][]int32{{2, 7}, ends}
	var results []device.Tensor
	for _, ends := range calls {
		n, lent := int(ends[len(ends)-1]), slices.Clone(ends)
		out := t.empty(n, cols)
		t.eagerly(func() {
			ops.AttendBidirectional(out, queries.Slice(0, n), keys.Slice(0, n), values.Slice(0, n), a, lent)
		})
		clear(lent)
		results = append(results, out)
	}
	for i, ends := range calls {
		var want []float32
		for _, end := range ends {
			from, to := len(want), int(end)*cols
			want = append(want, attend(q[from:to], k[from:to], v[from:to], cols, size, scale)...)
		}
		t.expect(want, results[i])
	}
	t.expect(q, queries)
}

// attend returns the attention of one sequence over itself.
func attend(q, k, v []float32, cols, size int, scale float64) (out []float32) {
	for at := 0; at < len(q); at += size {
		sums, total := make([]float64, size), 0.0
		for other := at % cols; other < len(k); other += cols {
			weight := math.Exp(scale * float64(project(q[at:][:size], k[other:][:size], nil, size)[0]))
			total += weight
			for j := range sums {
				sums[j] += weight * float64(v[other+j])
			}
		}
		for _, sum := range sums {
			out = append(out, float32(sum/total))
		}
	}
	return out
}

package cpu

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/roofline"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// encoderShape is a layer of an encoder, and the lengths of a step's sequences.
type encoderShape struct {
	name                 string
	heads, headSize, mlp int
	approximate          bool
	lengths              []int
}

// BenchmarkEncoder runs one layer. It reports each operator's share of the time, and the
// arithmetic of those that multiply as a share of the float32 FMA peak.
func BenchmarkEncoder(b *testing.B) {
	texts := []int{5, 256, 23, 190, 47, 230, 71, 160, 96, 211, 118, 139, 12, 244, 84, 162}
	for _, m := range []encoderShape{
		{"MiniLM", 12, 32, 1536, false, texts},
		{"SmolVLM", 12, 64, 3072, true, []int{1024}},
		{"QwenWindows", 16, 80, 3420, true, slices.Repeat([]int{64}, 16)},
		{"QwenWhole", 16, 72, 4304, true, []int{4096}},
	} {
		for _, dtype := range []plugin.DType{plugin.Float32, plugin.BFloat16} {
			b.Run(m.name+"/"+string(dtype), func(b *testing.B) { m.benchmark(b, openAs(b, fastest(), dtype, benchThreads(), "")) })
		}
	}
}

func (m encoderShape) benchmark(b *testing.B, d *dev) {
	ends, rows := endsOf(m.lengths)
	hidden, pairs := m.heads*m.headSize, 0
	for _, n := range m.lengths {
		pairs += n * n
	}
	buffer := func(cols int) []device.Tensor {
		t, err := d.NewTensor(rows, cols)
		require.NoError(b, err)
		return []device.Tensor{t}
	}
	x, y, sum, wide, act := buffer(hidden), buffer(hidden), buffer(hidden), buffer(m.mlp), buffer(m.mlp)
	qkv, square := slices.Concat(buffer(hidden), buffer(hidden), buffer(hidden)), randomPart(1, hidden, hidden, true)
	in, out := newLinear(b, d, true, square, square, square), newLinear(b, d, false, square)
	up, down := newLinear(b, d, false, randomPart(2, m.mlp, hidden, true)), newLinear(b, d, false, randomPart(3, hidden, m.mlp, true))
	a, err := d.NewBidirectional(device.BidirectionalSpec{Heads: m.heads, HeadSize: m.headSize, Scale: 0.002, MaxTokens: rows})
	require.NoError(b, err)
	norm := tensor(hidden, random(4, hidden)...)
	d.Write(x[0], random(5, rows*hidden))
	addNorm := func() {
		d.Combine(sum[0], x[0], y[0], 1, 1)
		d.LayerNorm(x[0], sum[0], norm, norm, 1e-6)
	}
	operators := []struct {
		name string
		macs int
		run  func()
	}{
		{"qkv", 3 * rows * hidden * hidden, func() { d.Linear(qkv, x[0], in) }},
		{"attention", 2 * pairs * hidden, func() { d.AttendBidirectional(sum[0], qkv[0], qkv[1], qkv[2], a, ends) }},
		{"output", rows * hidden * hidden, func() { d.Linear(y, sum[0], out) }},
		{"norm", 0, addNorm},
		{"up", rows * hidden * m.mlp, func() { d.Linear(wide, x[0], up) }},
		{"gelu", 0, func() { d.GELU(act[0], wide[0], m.approximate) }},
		{"down", rows * hidden * m.mlp, func() { d.Linear(y, act[0], down) }},
		{"norm", 0, addNorm},
	}
	// An operator's best time is the one that other programs disturbed least.
	best, peak := slices.Repeat([]float64{math.Inf(1)}, len(operators)), roofline.PeakFLOPS(benchThreads())
	for b.Loop() {
		for i, op := range operators {
			start := time.Now()
			op.run()
			best[i] = min(best[i], time.Since(start).Seconds())
		}
	}
	times, total := map[string]float64{}, 0.0
	for i, op := range operators {
		times[op.name], total = times[op.name]+best[i], total+best[i]
		if op.macs > 0 {
			b.ReportMetric(200*float64(op.macs)/best[i]/peak, "%FMA-"+op.name)
		}
	}
	for _, name := range []string{"attention", "norm", "gelu"} {
		b.ReportMetric(100*times[name]/total, "%time-"+name)
	}
	b.ReportMetric(1e3*total, "best-ms")
	b.ReportMetric(peak/1e9, "limit-GFLOP/s")
}

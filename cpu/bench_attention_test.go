package cpu

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/roofline"
	"github.com/belay-engine/belay/plugin"
)

func benchDevice(b *testing.B) *dev { return open(b, fastest(), plugin.BFloat16, benchThreads()) }

// compareSteps runs two steps in turn. It reports the median time of each under its name,
// and the median ratio of the first's time to the second's. It returns the first's seconds.
func compareSteps(b *testing.B, d *dev, names [2]string, steps ...func()) float64 {
	var seconds [2][]float64
	var ratios []float64
	for b.Loop() {
		for i, step := range steps {
			start := time.Now()
			step()
			seconds[i] = append(seconds[i], time.Since(start).Seconds())
		}
		ratios = append(ratios, seconds[0][len(ratios)]/seconds[1][len(ratios)])
	}
	require.NoError(b, d.Sync())
	b.ReportMetric(0, "ns/op")
	for i, name := range names {
		b.ReportMetric(1e6*median(seconds[i]), "µs-"+name)
	}
	b.ReportMetric(median(ratios), names[0]+"/"+names[1])
	return median(seconds[0])
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// ordinaryDecode returns the step of a layer that brings one request to that length.
func ordinaryDecode(b *testing.B, d *dev, spec attention.Spec, length int) func() {
	l := newLayer(b, d, spec, 1, newSequence(1, spec, length))
	l.store(row(0, length-1))
	step, q, k, v := l.inputs(row(length-1, 1))
	out := blank(1, q.Cols)
	return func() { l.ForwardWithSinks(out, q, k, v, l.weights, l.kv, l.Plan(step)) }
}

// latentDecode is ordinaryDecode for a latent layer. It fills the cache directly, since
// the queries of a whole prompt would be large.
func latentDecode(b *testing.B, d *dev, spec attention.LatentSpec, length int) func() {
	l := newLatentStack(b, d, spec, pageSlots, length)
	cache := l.caches[0].(*latentCache)
	for _, rows := range []slotRows{cache.latents, cache.indexKeys} {
		for slot := 0; slot*rows.size < len(rows.data); slot++ {
			d.encode(rows.row(slot), random(uint64(slot), rows.size/d.cacheType().Size()))
		}
	}
	step, in := l.inputs(row(length-1, 1))
	out := blank(1, spec.Heads*spec.ValueSize)
	return func() { l.Forward(out, in, l.params[0], cache, l.Plan(step)) }
}

// BenchmarkAttentionWindow decodes in a window layer of Gemma 3 4B's shape.
func BenchmarkAttentionWindow(b *testing.B) {
	d, spec := benchDevice(b), windowed(newSpec(8, 4, 256, pageSlots), 1024, false)
	compareSteps(b, d, [2]string{"at20windows", "at2windows"}, ordinaryDecode(b, d, spec, 20*spec.Window), ordinaryDecode(b, d, spec, 2*spec.Window))
}

// BenchmarkAttentionDelta decodes in a layer of Qwen3-Next's shape, from the state that
// a prompt has left.
func BenchmarkAttentionDelta(b *testing.B) {
	const chunk = 256
	d := benchDevice(b)
	decode := func(length int) func() {
		l, state := newDeltaLayer(b, d, deltaSpec(16, 32, 128, 128, 4), "", 2), int32(noState)
		for from := 0; from < length; from, state = from+chunk, 0 {
			l.forward(l.inputs(deltaRow{1, from, chunk, state, []int32{0}}))
		}
		// The new state goes to another block, so that every round is the same step.
		step, in := l.inputs(deltaRow{1, length, 1, 0, []int32{1}})
		out := l.forward(step, in)
		return func() { l.Forward(out, in, l.params, l.states, l.Plan(step)) }
	}
	compareSteps(b, d, [2]string{"at8192", "at256"}, decode(8192), decode(256))
}

// BenchmarkAttentionLatent decodes in a layer of DeepSeek-V2-Lite's shape, in turn with an
// ordinary layer of as many heads of 128, whose cache is seven times as large. Only the
// latent layer's time includes projections.
func BenchmarkAttentionLatent(b *testing.B) {
	for _, length := range []int{1024, 8192} {
		b.Run(fmt.Sprint(length), func(b *testing.B) {
			d, s := benchDevice(b), deepSeek(16)
			peak, flops := roofline.PeakFLOPS(benchThreads()), 2*s.Heads*(length*(2*s.Rank+s.RoPESize)+s.Rank*(s.KeySize+s.ValueSize))
			seconds := compareSteps(b, d, [2]string{"latent", "ordinary"},
				latentDecode(b, d, s, length), ordinaryDecode(b, d, newSpec(s.Heads, s.Heads, 128, pageSlots), length))
			b.ReportMetric(100*float64(flops)/seconds/peak, "%FMA")
		})
	}
}

// BenchmarkAttentionSparse decodes in a layer of DeepSeek-V3.2's shape, in turn with the
// same layer without its indexer.
func BenchmarkAttentionSparse(b *testing.B) {
	const length = 16384
	d, s := benchDevice(b), deepSeek(128)
	compareSteps(b, d, [2]string{"sparse", "dense"}, latentDecode(b, d, indexed(s, 2048, 64, 128), length), latentDecode(b, d, s, length))
}

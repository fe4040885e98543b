package cpu

import (
	"cmp"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/roofline"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// SmolLM2-135M's sizes.
const smolHidden, smolMLP, smolVocabulary = 576, 1536, 49152

// modelShape is the sizes of a [stack].
type modelShape struct {
	name                                              string
	heads, kvHeads, headSize, mlp, vocabulary, layers int
}

// modelShapes returns SmolLM2-135M, and two layers of Qwen3-8B with a small vocabulary.
func modelShapes() []modelShape {
	return []modelShape{{"135M", 9, 3, 64, smolMLP, smolVocabulary, 30}, {"wide", 32, 8, 128, 12288, 8192, 2}}
}

// flops counts the multiplications and additions in a step of that many requests alike.
func (m modelShape) flops(requests int, r attention.Row) int {
	hidden := m.heads * m.headSize
	layer := 2*hidden + 2*m.kvHeads*m.headSize + 3*m.mlp + 2*(r.Computed+(r.Scheduled+1)/2)
	return 2 * requests * hidden * (r.Scheduled*m.layers*layer + m.vocabulary)
}

func benchThreads() int { return min(machine.Probe().Threads(), runtime.GOMAXPROCS(0)) }

func eachWidth(b *testing.B, run func(b *testing.B, quantization string)) {
	for _, quantization := range weightForms() {
		b.Run(cmp.Or(quantization, "default"), func(b *testing.B) { run(b, quantization) })
	}
}

// BenchmarkStep reports each step's traffic and arithmetic as shares of the
// machine's limits, measured just before it.
func BenchmarkStep(b *testing.B) {
	for _, m := range modelShapes() {
		b.Run(m.name, func(b *testing.B) { eachWidth(b, m.benchmarkSteps) })
	}
}

func (m modelShape) benchmarkSteps(b *testing.B, quantization string) {
	spec := newSpec(m.heads, m.kvHeads, m.headSize, 16)
	spec.Scale, spec.Layers, spec.MaxNumBatchedTokens, spec.MaxModelLen = 0.125, m.layers, 512, 4096
	s := newStack(b, openAs(b, fastest(), plugin.BFloat16, benchThreads(), quantization), spec, m.mlp, m.vocabulary, 256)
	for _, c := range []struct {
		name     string
		requests int
		attention.Row
	}{
		{"decode1", 1, row(128, 1)}, {"decode4", 4, row(128, 1)}, {"decode16", 16, row(128, 1)},
		{"decode1At4096", 1, row(4095, 1)},
		{"prefill512", 1, row(0, 512)}, {"prefill512At4096", 1, row(4096-512, 512)},
	} {
		b.Run(c.name, func(b *testing.B) {
			bandwidth, err := roofline.ReadBandwidth(benchThreads())
			require.NoError(b, err)
			peak, in := roofline.PeakFLOPS(benchThreads()), s.inputs(c.requests, c.Row)
			for b.Loop() {
				require.NoError(b, s.step(in))
			}
			steps, tokens := float64(b.N)/b.Elapsed().Seconds(), c.requests*c.Scheduled
			bytes := int(s.weights.Used()) + 2*c.requests*(c.Computed+c.Scheduled)*m.layers*2*m.kvHeads*m.headSize
			b.ReportMetric(steps*float64(tokens), "tokens/s")
			b.ReportMetric(bandwidth/1e9, "limit-GB/s")
			b.ReportMetric(peak/1e9, "limit-GFLOP/s")
			b.ReportMetric(100*steps*float64(bytes)/bandwidth, "%bandwidth")
			b.ReportMetric(100*steps*float64(m.flops(c.requests, c.Row))/peak, "%FMA")
		})
	}
}

// BenchmarkExperts runs layers of Granite 3.1 1B-A400M's experts, in turn with dense
// MLPs of as many weights as a token meets. It reports the median ratio of their speeds.
func BenchmarkExperts(b *testing.B) { eachWidth(b, benchmarkExperts) }

func benchmarkExperts(b *testing.B, quantization string) {
	// There are enough layers that no cache holds their weights.
	const layers, hidden, size, topK, maxTokens = 8, 1024, 512, 8, 512
	d, spec := openAs(b, fastest(), plugin.BFloat16, benchThreads(), quantization), randomExperts(softmaxRouting(32, topK), hidden, size, maxTokens)
	expert, err := spec.Expert(0)
	require.NoError(b, err)
	spec.Expert = func(int) (device.Expert, error) { return expert, nil }
	up, down := randomPart(1, topK*size, hidden, false), randomPart(2, hidden, topK*size, false)
	var mixtures [layers]*experts
	var gateUps, downs [layers]device.Linear
	for i := range layers {
		mixtures[i], gateUps[i], downs[i] = newExperts(b, d, spec), newLinear(b, d, false, up, up), newLinear(b, d, false, down)
	}
	for _, tokens := range []int{1, 16, maxTokens} {
		b.Run(fmt.Sprint(tokens), func(b *testing.B) {
			x, both, act, out := tensor(hidden, random(3, tokens*hidden)...), blank(tokens, 2*topK*size), blank(tokens, topK*size), blank(tokens, hidden)
			var shares []float64
			for b.Loop() {
				i, start := len(shares)%layers, time.Now()
				d.Experts(out, x, mixtures[i])
				between := time.Now()
				d.Linear([]device.Tensor{both}, x, gateUps[i])
				d.SwiGLU(act, both)
				d.Linear([]device.Tensor{out}, act, downs[i])
				shares = append(shares, 100*time.Since(between).Seconds()/between.Sub(start).Seconds())
			}
			b.ReportMetric(median(shares), "%-of-dense")
		})
	}
}

func BenchmarkPack(b *testing.B) {
	weight := device.NewArray(plugin.BFloat16, smolHidden, random(1, smolVocabulary*smolHidden))
	eachWidth(b, func(b *testing.B, quantization string) {
		b.SetBytes(int64(len(weight.Data)))
		for b.Loop() {
			d := newDevice(fastest(), plugin.BFloat16, benchThreads(), 1<<30, nil)
			d.quantization = quantization
			newLinear(b, d, false, device.LinearPart{Weight: weight})
			require.NoError(b, d.Close())
		}
	})
}

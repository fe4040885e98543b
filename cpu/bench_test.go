package cpu

import (
	"cmp"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/roofline"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// SmolLM2-135M's shape.
const (
	smolHidden, smolKV, smolMLP, smolVocabulary, smolLayers = 576, 192, 1536, 49152, 30

	smolBody = smolLayers * smolHidden * (2*smolHidden + 2*smolKV + 3*smolMLP)
	smolHead = smolVocabulary * smolHidden
)

func benchThreads() int { return min(machine.Probe().Threads(), runtime.GOMAXPROCS(0)) }

func newSmolStack(b *testing.B, quantization string) *stack {
	spec := newSpec(9, 3, 64, 16)
	spec.Scale, spec.Layers, spec.MaxNumBatchedTokens, spec.MaxModelLen = 0.125, smolLayers, 512, 4096
	return newStack(b, openAs(b, fastest(), plugin.BFloat16, benchThreads(), quantization), spec, smolMLP, smolVocabulary, 256)
}

func eachWidth(b *testing.B, run func(b *testing.B, quantization string)) {
	for _, quantization := range weightForms() {
		b.Run(cmp.Or(quantization, "bf16"), func(b *testing.B) { run(b, quantization) })
	}
}

// BenchmarkStep reports each step's traffic and arithmetic as shares of the
// machine's limits, measured just before it.
func BenchmarkStep(b *testing.B) { eachWidth(b, benchmarkSteps) }

func benchmarkSteps(b *testing.B, quantization string) {
	s := newSmolStack(b, quantization)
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
			bytes := int(s.weights.Used()) + 2*c.requests*(c.Computed+c.Scheduled)*smolLayers*2*smolKV
			flops := 2 * (tokens*smolBody + c.requests*smolHead + tokens*(c.Computed+(c.Scheduled+1)/2)*smolLayers*2*smolHidden)
			b.ReportMetric(steps*float64(tokens), "tokens/s")
			b.ReportMetric(bandwidth/1e9, "limit-GB/s")
			b.ReportMetric(peak/1e9, "limit-GFLOP/s")
			b.ReportMetric(100*steps*float64(bytes)/bandwidth, "%bandwidth")
			b.ReportMetric(100*steps*float64(flops)/peak, "%FMA")
		})
	}
}

func BenchmarkPack(b *testing.B) {
	weight := device.NewArray(plugin.BFloat16, smolHidden, random(1, smolHead))
	eachWidth(b, func(b *testing.B, quantization string) {
		b.SetBytes(int64(len(weight.Data)))
		for b.Loop() {
			d := newDevice(fastest(), plugin.BFloat16, benchThreads(), 1<<30)
			d.quantization = quantization
			newLinear(b, d, false, device.LinearPart{Weight: weight})
			require.NoError(b, d.Close())
		}
	})
}

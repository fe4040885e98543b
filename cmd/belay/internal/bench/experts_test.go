//go:build e2e && linux

package bench_test

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cmd/belay/internal/bench"
	"github.com/belay-engine/belay/host"
)

// A token meets 429 million of the first model's weights, and 362 million of the second's.
const (
	expertModel = "ibm-granite/granite-3.1-1b-a400m-instruct"
	denseModel  = "HuggingFaceTB/SmolLM2-360M-Instruct"
)

// BenchmarkExperts compares a mixture of experts with a dense model, each by the
// rate at which it gets through the weights that a token meets.
func BenchmarkExperts(b *testing.B) {
	for _, quantization := range []string{"", "int8"} {
		b.Run(cmp.Or(quantization, "default"), func(b *testing.B) { compareWithDense(b, quantization) })
	}
	belay := buildBelay(b)
	benchmarkMemory(b, belay, expertModel, loadedBytes(b, belay, expertModel), 24*2*8*64*2) // Layers, K and V, heads, head size, float16.
}

func compareWithDense(b *testing.B, quantization string) {
	start := func(model string) (*host.Engine, bench.Cost) {
		engine := startReal(b, host.Config{Device: "cpu", Model: model, Quantization: quantization})
		cost, err := bench.CostOf(engine.Info().Config, engine.Info().Model)
		require.NoError(b, err)
		return engine, cost
	}
	experts, expertsCost := start(expertModel)
	dense, denseCost := start(denseModel)
	// share turns the two models' token rates into a ratio of their work.
	share := func(expertsWork, denseWork int64) func(float64, float64) float64 {
		return func(expertsRate, denseRate float64) float64 {
			return 100 * expertsRate * float64(expertsWork) / (denseRate * float64(denseWork))
		}
	}
	b.Run("decode", func(b *testing.B) {
		interleave(b, "%-of-dense-bytes/s", share(expertsCost.StepBytes, denseCost.StepBytes),
			decodeRate(b, experts, story()), decodeRate(b, dense, story()))
	})
	b.Run("prefill-512", func(b *testing.B) {
		interleave(b, "%-of-dense-FLOP/s", share(expertsCost.TokenFLOPs, denseCost.TokenFLOPs),
			prefillRate(b, experts, 512), prefillRate(b, dense, 512))
	})
}

// prefillRate returns a function that runs a new random prompt and returns its prefill rate.
func prefillRate(b *testing.B, engine *host.Engine, tokens int) func() float64 {
	workload := bench.Workload{Streams: 1, InputLen: tokens, OutputLen: 1}
	return func() float64 {
		rates, err := bench.Time(b.Context(), engine, workload.Requests(engine.Info().Model.VocabSize)...)
		require.NoError(b, err)
		return rates.Prefill
	}
}

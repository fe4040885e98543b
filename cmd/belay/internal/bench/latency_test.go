//go:build e2e && linux

package bench_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cmd/belay/internal/bench"
	"github.com/belay-engine/belay/host"
)

// BenchmarkStreamBesidePrefill reports a stream's longest gap, in its usual steps, while
// a prompt of 4,096 tokens is prefilled, and the time that the stream adds to that prefill.
func BenchmarkStreamBesidePrefill(b *testing.B) {
	engine := startReal(b, host.Config{Device: "cpu", DisablePrefixCaching: true})
	prompt := make(host.Tokens, 4096)
	for i := range prompt {
		prompt[i] = 100 + rand.Int32N(10_000)
	}
	prefill := func() float64 {
		began := time.Now()
		_, err := engine.Generate(b.Context(), host.Request{Prompt: prompt, Params: host.Params{MaxTokens: 1}})
		require.NoError(b, err)
		return time.Since(began).Seconds()
	}
	var gaps, added []float64
	for b.Loop() {
		alone := prefill()
		request := story()
		request.Params.MaxTokens, request.Params.Logprobs = 4096, new(0)
		stream, err := engine.Stream(b.Context(), request)
		require.NoError(b, err)
		nextGap := func() float64 {
			began := time.Now()
			_, err := stream.Recv()
			require.NoError(b, err)
			return time.Since(began).Seconds()
		}
		usual := make([]float64, benchSteps)
		for i := range usual {
			usual[i] = nextGap()
		}
		beside := make(chan float64, 1)
		go func() { beside <- prefill() }()
		var during []float64
		for len(beside) == 0 {
			during = append(during, nextGap())
		}
		stream.Close()
		gaps, added = append(gaps, slices.Max(during)/bench.Summarize(usual).Median), append(added, 100*(<-beside/alone-1))
	}
	b.ReportMetric(bench.Summarize(gaps).Median, "steps-in-longest-gap")
	b.ReportMetric(bench.Summarize(added).Median, "%-slower-prefill")
	b.ReportMetric(0, "ns/op")
}

//go:build e2e && linux

package bench_test

import (
	"crypto/rand"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

// BenchmarkDrafters times whole greedy requests, prefill included, with and without a drafter.
func BenchmarkDrafters(b *testing.B) {
	const target = "HuggingFaceTB/SmolLM2-360M-Instruct"
	plain := startReal(b, host.Config{Model: target, Device: "cpu"})
	for _, c := range []struct {
		name, drafter string
		streams       int
	}{
		{"135M/1", `"model": "` + model + `"`, 1},
		{"135M/16", `"model": "` + model + `"`, 16},
		{"int4/1", `"model": "` + target + `", "quantization": "int4"`, 1},
		{"int8/1", `"model": "` + target + `", "quantization": "int8"`, 1},
	} {
		b.Run(c.name, func(b *testing.B) {
			drafting := startReal(b, host.Config{Model: target, Device: "cpu", SpeculativeConfig: `{"method": "draft_model", "num_speculative_tokens": 4, ` + c.drafter + `}`})
			interleave(b, "x-faster", func(base, other float64) float64 { return other / base }, wholeRate(b, plain, c.streams), wholeRate(b, drafting, c.streams))
			s := drafting.Stats()
			b.ReportMetric(float64(s.DraftTokens)/float64(s.OutputTokens), "drafts/token")
			b.ReportMetric(float64(s.AcceptedDrafts[0])/float64(max(s.Drafts, 1)), "first-accepted")
		})
	}
}

// wholeRate returns a function that runs so many streams, on other topics each time, and returns
// their tokens in a second.
func wholeRate(b *testing.B, engine *host.Engine, streams int) func() float64 {
	topics := []string{
		"Write a story about a lighthouse keeper.", "Explain how vaccines work.", "Write a Python function that merges two sorted lists.",
		"Give me advice on learning a language.", "Describe the water cycle.", "Write a letter to a landlord about a broken heater.", "What causes inflation?",
	}
	turn := 0
	return func() float64 {
		const tokens = 96
		var requests []host.Request
		for i := range streams {
			r := greedyChat(fmt.Sprintf("%d. %s", i+1, topics[(turn+i)%len(topics)]), tokens-1)
			r.Params.IgnoreEOS, r.Params.CacheSalt = true, rand.Text()
			requests = append(requests, r)
		}
		turn++
		start := time.Now()
		_, err := engine.Generate(b.Context(), requests...)
		require.NoError(b, err)
		return float64(streams*tokens) / time.Since(start).Seconds()
	}
}

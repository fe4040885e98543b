//go:build e2e && linux && cgo

package test

import (
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

// The text was written for this test, so no model has learnt it.
func TestRealModelInInt8KeepsItsPerplexity(t *testing.T) {
	text, err := os.ReadFile("../testdata/perplexity.txt")
	require.NoError(t, err)
	perplexity := func(quantization string) float64 {
		engine, _ := startReal(t, host.Config{Device: "cpu", Quantization: quantization})
		outputs, err := engine.Generate(t.Context(), host.Request{
			Prompt: host.Text(text), Params: host.Params{MaxTokens: 1, PromptLogprobs: new(0)},
		})
		require.NoError(t, err)
		scores, sum := outputs[0].PromptLogprobs, 0.0
		require.Greater(t, len(scores), 800)
		for _, s := range scores {
			sum += float64(s.Logprob)
		}
		return math.Exp(-sum / float64(len(scores)))
	}
	bfloat16, quantized := perplexity(""), perplexity("int8")
	t.Logf("perplexity is %.4f in bfloat16 and %.4f in int8: %+.2f%%", bfloat16, quantized, 100*(quantized/bfloat16-1))
	assert.InEpsilon(t, bfloat16, quantized, 0.015)
	assert.NotEqual(t, bfloat16, quantized, "the weights were not quantized")
}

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

// scoreText returns the logprobs of a text that was written for these tests, so
// that no model has learnt it.
func scoreText(t *testing.T, cfg host.Config) (logprobs []float64) {
	text, err := os.ReadFile("../testdata/perplexity.txt")
	require.NoError(t, err)
	cfg.Device = "cpu"
	engine, _ := startReal(t, cfg)
	outputs, err := engine.Generate(t.Context(), host.Request{
		Prompt: host.Text(text), Params: host.Params{MaxTokens: 1, PromptLogprobs: new(0)},
	})
	require.NoError(t, err)
	for _, s := range outputs[0].PromptLogprobs {
		logprobs = append(logprobs, float64(s.Logprob))
	}
	require.Greater(t, len(logprobs), 800)
	return logprobs
}

func TestRealModelInInt8KeepsItsPerplexity(t *testing.T) {
	perplexity := func(quantization string) float64 {
		logprobs, sum := scoreText(t, host.Config{Quantization: quantization}), 0.0
		for _, logprob := range logprobs {
			sum += logprob
		}
		return math.Exp(-sum / float64(len(logprobs)))
	}
	bfloat16, quantized := perplexity(""), perplexity("int8")
	t.Logf("perplexity is %.4f in bfloat16, %.4f in int16 and %.4f in int8: %+.2f%%", bfloat16, perplexity("int16"), quantized, 100*(quantized/bfloat16-1))
	assert.InEpsilon(t, bfloat16, quantized, 0.015)
	assert.NotEqual(t, bfloat16, quantized, "the weights were not quantized")
}

func TestRealModelInInt16IsFarCloserToFloat32ThanBFloat16Arithmetic(t *testing.T) {
	// The same mean, between transformers 5.27.1 in bfloat16 and in float32.
	const bfloat16Arithmetic = 0.0315
	want := scoreText(t, host.Config{DType: "float32"})
	meanError := func(quantization string) (mean float64) {
		for i, got := range scoreText(t, host.Config{Quantization: quantization}) {
			mean += math.Abs(got-want[i]) / float64(len(want))
		}
		return mean
	}
	bfloat16, int16s := meanError(""), meanError("int16")
	t.Logf("against float32, logprobs are off by a mean of %.2g in bfloat16, %.2g in int16 and %.2g in int8", bfloat16, int16s, meanError("int8"))
	assert.Less(t, int16s, bfloat16Arithmetic/10)
	assert.NotEqual(t, bfloat16, int16s, "the weights were not quantized")
}

//go:build e2e && linux && cgo

package test

import (
	"cmp"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

const smolLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

// scoreText returns the logprobs of a text that was written for these tests, so
// that no model has learnt it.
func scoreText(t *testing.T, cfg host.Config) (logprobs []float64) {
	text, err := os.ReadFile("../testdata/perplexity.txt")
	require.NoError(t, err)
	cfg.Device, cfg.Model = "cpu", cmp.Or(cfg.Model, smolLM2)
	engine := startFromHub(t, cfg)
	defer func() { assert.NoError(t, engine.Close()) }()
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
	bfloat16, quantized := perplexity("none"), perplexity("int8")
	t.Logf("perplexity is %.4f in bfloat16, %.4f in int16 and %.4f in int8: %+.2f%%", bfloat16, perplexity("int16"), quantized, 100*(quantized/bfloat16-1))
	assert.InEpsilon(t, bfloat16, quantized, 0.015)
	assert.NotEqual(t, bfloat16, quantized, "the weights were not quantized")
}

// errorsAgainstFloat32 returns a function that gives a quantization's mean error of a logprob.
func errorsAgainstFloat32(t *testing.T, model string) func(quantization string) float64 {
	want := scoreText(t, host.Config{Model: model, DType: "float32"})
	return func(quantization string) (mean float64) {
		for i, got := range scoreText(t, host.Config{Model: model, Quantization: quantization}) {
			mean += math.Abs(got-want[i]) / float64(len(want))
		}
		t.Logf("with --quantization=%s, logprobs are off by a mean of %.2g", quantization, mean)
		return mean
	}
}

// bfloat16Arithmetic has the same mean, between transformers 5.27.1 in bfloat16 and in float32.
var bfloat16Arithmetic = map[string]float64{
	smolLM2: 0.0315, "HuggingFaceTB/SmolLM2-360M-Instruct": 0.0273, "ibm-granite/granite-3.1-1b-a400m-instruct": 0.0405,
}

func TestRealModelsByDefaultHaveAFifthOfBFloat16sError(t *testing.T) {
	for model, bound := range bfloat16Arithmetic {
		t.Run(model, func(t *testing.T) {
			meanError := errorsAgainstFloat32(t, model)
			assert.Less(t, meanError(""), bound/5)
			assert.Less(t, meanError("none"), bound/5)
		})
	}
}

func TestRealModelInInt16IsFarCloserToFloat32ThanBFloat16Arithmetic(t *testing.T) {
	meanError := errorsAgainstFloat32(t, smolLM2)
	int16s := meanError("int16")
	assert.Less(t, int16s, bfloat16Arithmetic[smolLM2]/10)
	assert.NotEqual(t, meanError("none"), int16s, "the weights were not quantized")
	assert.Less(t, int16s, meanError("int8"))
}

func TestRealModelInInt4IsNoFurtherFromFloat32ThanQ4_0(t *testing.T) {
	// The same mean for transformers in float32, with the weights of a Q4_0 file as the
	// gguf package rounds them: Q4_0 for the layers, and Q8_0 for the embedding.
	const q4_0 = 0.486
	assert.Less(t, errorsAgainstFloat32(t, smolLM2)("int4"), q4_0)
}

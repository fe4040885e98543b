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

// The model has 9 heads and 3 KV heads, so 3 devices can share it.
func TestRealModelInW8A8KeepsItsPerplexityOnTheStandIn(t *testing.T) {
	useStandIn(t)
	text, err := os.ReadFile("../testdata/perplexity.txt")
	require.NoError(t, err)
	perplexity := func(scheme string, ranks int) float64 {
		cfg := host.Config{Device: "ascend", Quantization: scheme, TensorParallelSize: ranks, MaxNumSeqs: 1, MaxModelLen: 1024, NumBlocks: 8}
		engine, _ := startReal(t, cfg)
		request := host.Request{Prompt: host.Text(text), Params: host.Params{MaxTokens: 1, PromptLogprobs: new(0)}}
		outputs, err := engine.Generate(t.Context(), request)
		require.NoError(t, err)
		require.Greater(t, len(outputs[0].PromptLogprobs), 800)
		var surprise deviation
		surprise.add(t, make([]float32, len(outputs[0].PromptLogprobs)), outputs[0].PromptLogprobs)
		return math.Exp(surprise.mean())
	}
	bfloat16 := perplexity("", 1)
	for _, ranks := range []int{1, 3} {
		quantized := perplexity("int8", ranks)
		t.Logf("perplexity is %.4f in bfloat16, and %.4f in W8A8 on %d devices: %+.2f%%", bfloat16, quantized, ranks, 100*(quantized/bfloat16-1))
		assert.InEpsilon(t, bfloat16, quantized, 0.05)
		assert.NotEqual(t, bfloat16, quantized, "the weights were not quantized")
	}
	int4 := perplexity("int4", 1)
	t.Logf("perplexity is %.4f in int4: %+.2f%%", int4, 100*(int4/bfloat16-1))
	assert.InEpsilon(t, bfloat16, int4, 0.3)
	assert.Greater(t, int4, bfloat16)
}

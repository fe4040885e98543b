package reference

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

func TestPoolingAgreesWithTransformers(t *testing.T) {
	for name, pool := range map[string]func(*Model, fixture.PoolingCase) []float64{
		"bert": func(m *Model, c fixture.PoolingCase) []float64 { return Mean(m.Encode(c.Tokens, nil)) },
		"bert-reranker": func(m *Model, c fixture.PoolingCase) []float64 {
			return m.Classify(m.Encode(c.Tokens, c.TokenTypes)[0])
		},
		"qwen3-embedding": func(m *Model, c fixture.PoolingCase) []float64 { return m.Predict(c.Tokens).Hidden },
	} {
		want := fixture.LoadPooling(t, name)
		model := load(t, want.Dir)
		model.Tied = true // An embedder has no lm_head.
		for _, c := range want.Cases[:3] {
			require.InDeltaSlice(t, c.Output, pool(model, c), 2e-4, name)
		}
	}
}

func TestImagesAgreeWithTransformers(t *testing.T) {
	want := fixture.LoadVision(t, "qwen2.5-vl")
	c := want.Case(t, "exact")
	var images []plugin.Image
	for i, run := range c.Images {
		image := plugin.Image{Start: run.Start, Len: run.Len, Width: run.Width, Height: run.Height, RGB: want.RGB(t, c.Pictures[i])}
		for channel := range 3 {
			image.Mean[channel], image.Std[channel] = 255*want.Mean[channel], 255*want.Std[channel]
		}
		images = append(images, image)
	}
	model, tokens := load(t, want.Dir).Seeing(images...), slices.Concat(c.Tokens, c.Greedy)
	for i, logprob := range slices.Concat(c.Logprobs, c.GreedyLogprobs) {
		position := c.ScoredFrom + i
		require.InDelta(t, logprob, model.Predict(tokens[:position]).Logprobs[tokens[position]], 2e-4, "position %d", position)
	}
}

func TestAMergedAdapterAgreesWithPEFT(t *testing.T) {
	// Under rsLoRA, the scale is lora_alpha over the root of the rank.
	const scale = 6.0 / 2
	want := fixture.LoadAdapter(t, "llama-rslora")
	model, prompt := load(t, fixture.Load(t, want.Base).Dir).merge(readWeights(t, want.Dir), scale), want.Prompts[1]
	for i, logprob := range prompt.Logprobs {
		require.InDelta(t, logprob, model.Predict(prompt.Tokens[:i+1]).Logprobs[prompt.Tokens[i+1]], 2e-4, "position %d", i+1)
	}
}

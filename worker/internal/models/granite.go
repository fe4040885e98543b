package models

import (
	"cmp"

	"github.com/belay-engine/belay/worker/nn"
)

// graniteConfig holds the keys that Granite and GraniteMoE have.
type graniteConfig struct {
	llamaConfig
	EmbeddingMultiplier float32 `json:"embedding_multiplier"`
	AttentionMultiplier float32 `json:"attention_multiplier"`
	ResidualMultiplier  float32 `json:"residual_multiplier"`
	LogitsScaling       float32 `json:"logits_scaling"`
}

func graniteDefaults() graniteConfig {
	c := graniteConfig{EmbeddingMultiplier: 1, AttentionMultiplier: 1, ResidualMultiplier: 1, LogitsScaling: 1}
	c.decoderConfig = decoderDefaults()
	return c
}

func (c *graniteConfig) resolve() error {
	return cmp.Or(
		c.decoderConfig.resolve(),
		checkFactor("embedding_multiplier", c.EmbeddingMultiplier),
		checkFactor("attention_multiplier", c.AttentionMultiplier),
		checkFactor("residual_multiplier", c.ResidualMultiplier),
		checkFactor("logits_scaling", c.LogitsScaling),
	)
}

// describe is Llama's formula with four multipliers, round any feed-forward layer.
func (c *graniteConfig) describe(m *nn.Model, feedForward func(l nn.Scope, x *nn.Value) *nn.Value) {
	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize).Scale(c.EmbeddingMultiplier)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.Scale, attn.QKVBias, attn.OutBias = c.AttentionMultiplier, c.AttentionBias, c.AttentionBias
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn).Scale(c.ResidualMultiplier))
		x = x.Add(feedForward(l, l.RMSNorm("post_attention_layernorm", x, c.NormEps)).Scale(c.ResidualMultiplier))
	}
	// The head is linear, and its input is far smaller than the logits.
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps).Scale(1/c.LogitsScaling), c.Tied)
}

// granite is IBM's dense Granite 3.
func granite(m *nn.Model, file configFile) error {
	c := graniteDefaults()
	if err := file.read(&c); err != nil {
		return err
	}
	c.describe(m, func(l nn.Scope, x *nn.Value) *nn.Value {
		return l.MLP("mlp", x, nn.MLP{Size: c.MLPSize, Bias: c.MLPBias})
	})
	return nil
}

package models

import "github.com/belay-engine/belay/worker/nn"

type llamaConfig struct {
	decoderConfig
	AttentionBias bool `json:"attention_bias"`
	MLPBias       bool `json:"mlp_bias"`
}

// llama is Llama 2 and 3, and the many models saved in their form.
func llama(m *nn.Model, file configFile) error {
	c := llamaConfig{decoderConfig: decoderDefaults()}
	if err := file.read(&c); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		x = c.layer(i, l, x, l.RMSNorm("input_layernorm", x, c.NormEps))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

// layer adds to x the attention of input, and then an MLP.
func (c *llamaConfig) layer(i int, l nn.Scope, x, input *nn.Value) *nn.Value {
	attn := c.attention(i)
	attn.QKVBias, attn.OutBias = c.AttentionBias, c.AttentionBias
	x = x.Add(l.Attention("self_attn", input, attn))
	return x.Add(l.MLP("mlp", l.RMSNorm("post_attention_layernorm", x, c.NormEps), nn.MLP{Size: c.MLPSize, Bias: c.MLPBias}))
}

package models

import "github.com/belay-engine/belay/worker/nn"

type qwen3Config struct {
	qwenConfig
	AttentionBias bool `json:"attention_bias"`
}

// qwen3 normalises each head of Q and K, and makes Qwen2's biases optional.
func qwen3(m *nn.Model, file configFile) error {
	c := qwen3Config{qwenConfig: qwenDefaults()}
	c.HeadSize = new(128)
	return c.describe(m, file)
}

func (c *qwen3Config) describe(m *nn.Model, file configFile) error {
	c.slides = func(layer int) bool { return layer >= c.MaxWindowLayers }
	if err := file.read(c); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.QKNorm, attn.QKVBias, attn.OutBias = nn.NormEachHead, c.AttentionBias, c.AttentionBias
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		x = x.Add(l.MLP("mlp", l.RMSNorm("post_attention_layernorm", x, c.NormEps), nn.MLP{Size: c.MLPSize}))
		m.AddImageFeatures(x, 1+i)
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

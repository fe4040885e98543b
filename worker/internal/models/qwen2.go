package models

import "github.com/belay-engine/belay/worker/nn"

// qwenConfig holds the keys that all the Qwen families have.
type qwenConfig struct {
	decoderConfig
	// Most checkpoints name a sliding window, and switch it off.
	UseSlidingWindow bool `json:"use_sliding_window"`
	MaxWindowLayers  int  `json:"max_window_layers"`
}

func qwenDefaults() qwenConfig {
	c := qwenConfig{decoderConfig: decoderDefaults(), MaxWindowLayers: 28}
	c.VocabSize, c.MLPSize, c.KVHeads, c.MaxPositions, c.SlidingWindow = 151936, 22016, new(32), 32768, new(4096)
	return c
}

func (c *qwenConfig) resolve() error {
	if !c.UseSlidingWindow {
		c.SlidingWindow = nil
	}
	return c.decoderConfig.resolve()
}

// qwen2 is Qwen2 and Qwen2.5, which always have a bias on Q, K and V.
func qwen2(m *nn.Model, file configFile) error {
	c := qwenDefaults()
	return c.describeQwen2(m, file)
}

func (c *qwenConfig) describeQwen2(m *nn.Model, file configFile) error {
	c.slides = func(layer int) bool { return layer >= c.MaxWindowLayers }
	if err := file.read(c); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.QKVBias = true
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		x = x.Add(l.MLP("mlp", l.RMSNorm("post_attention_layernorm", x, c.NormEps), nn.MLP{Size: c.MLPSize}))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

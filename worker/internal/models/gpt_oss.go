package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

type gptOSSConfig struct {
	llamaConfig
	Alpha float32 `json:"swiglu_alpha"`
	Limit float32 `json:"swiglu_limit"`
}

func (c *gptOSSConfig) resolve() error {
	if c.Parameters == nil && c.Scaling == nil {
		c.Parameters = map[string]any{"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096.0}
	}
	return cmp.Or(c.decoderConfig.resolve(), checkFactor("swiglu_alpha", c.Alpha), checkFactor("swiglu_limit", c.Limit))
}

// gptOSS has sinks, a short window in every other layer, and experts with biases
// and a clipped activation.
func gptOSS(m *nn.Model, file configFile) error {
	c := gptOSSConfig{llamaConfig{decoderConfig: decoderDefaults(), AttentionBias: true}, 1.702, 7}
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.NormEps = 201088, 2880, 2880, 36, 1e-5
	c.Heads, c.KVHeads, c.HeadSize, c.MaxPositions, c.Theta, c.SlidingWindow = 64, new(8), new(64), 131072, 150000, new(128)
	c.slides = func(layer int) bool { return layer%2 == 0 }
	routing := router(device.Softmax, 128, 4)
	if err := cmp.Or(file.read(&c), file.readRouter(&routing)); err != nil {
		return err
	}
	moe := nn.Experts{Routing: routing, Size: c.MLPSize, Router: "router", Clipping: device.Clipping{Alpha: c.Alpha, Limit: c.Limit}, Interleaved: true}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.Sinks, attn.QKVBias, attn.OutBias = true, c.AttentionBias, c.AttentionBias
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		x = x.Add(l.Experts("mlp", l.RMSNorm("post_attention_layernorm", x, c.NormEps), moe))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

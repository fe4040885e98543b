package models

import (
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

type glm4MoEConfig struct {
	deepSeekMoEConfig
	AttentionBias bool `json:"attention_bias"`
	QKNorm        bool `json:"use_qk_norm"`
}

// glm4MoE is GLM-4.5 to 4.7. It has ordinary attention, with RoPE on half of each
// head, and DeepSeek V3's experts.
func glm4MoE(m *nn.Model, file configFile) error {
	var c glm4MoEConfig
	c.decoderConfig, c.ExpertSize, c.SharedExperts, c.DenseLayers = decoderDefaults(), 1408, 1, 1
	c.VocabSize, c.MLPSize, c.Layers, c.Heads, c.KVHeads, c.NormEps = 151552, 10944, 46, 96, new(8), 1e-5
	c.MaxPositions, c.PartialRotaryFactor, c.AllowPartial = 131072, 0.5, true
	c.routing = router(device.Sigmoid, 128, 8)
	if err := c.read(m, file, &c, "norm_topk_prob"); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.QKVBias = c.AttentionBias
		if c.QKNorm {
			attn.QKNorm = nn.NormEachHead
		}
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		x = x.Add(c.feedForward(i, l, l.RMSNorm("post_attention_layernorm", x, c.NormEps)))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

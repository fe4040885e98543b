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
	if err := c.read(file, &c, "norm_topk_prob"); err != nil {
		return err
	}
	c.carriesSum = true
	return c.describe(m, func(layer int, l nn.Scope, x *nn.Value) *nn.Value {
		attn := c.attention(min(layer, c.Layers-1))
		attn.QKVBias = c.AttentionBias
		if c.QKNorm {
			attn.QKNorm = nn.NormEachHead
		}
		return l.Attention("self_attn", x, attn)
	})
}

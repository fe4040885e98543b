package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/nn"
)

type glm4MoEConfig struct {
	decoderConfig
	AttentionBias bool `json:"attention_bias"`
	QKNorm        bool `json:"use_qk_norm"`
	ExpertSize    int  `json:"moe_intermediate_size"`
	SharedExperts int  `json:"n_shared_experts"`
	DenseLayers   int  `json:"first_k_dense_replace"`
	MTPLayers     int  `json:"num_nextn_predict_layers"`
}

func (c *glm4MoEConfig) resolve() error {
	return cmp.Or(
		c.decoderConfig.resolve(),
		checkSize("moe_intermediate_size", c.ExpertSize, maxSize),
		checkSize("n_shared_experts", c.SharedExperts, maxSize/max(c.ExpertSize, 1)),
	)
}

// glm4MoE is GLM-4.5 to 4.7. RoPE turns half of each head. After a few dense layers
// come experts that a grouped sigmoid router chooses, and shared ones.
func glm4MoE(m *nn.Model, file configFile) error {
	c := glm4MoEConfig{decoderConfig: decoderDefaults(), ExpertSize: 1408, SharedExperts: 1, DenseLayers: 1, MTPLayers: 1}
	c.VocabSize, c.MLPSize, c.Layers, c.Heads, c.KVHeads, c.NormEps = 151552, 10944, 46, 96, new(8), 1e-5
	c.MaxPositions, c.PartialRotaryFactor, c.AllowPartial = 131072, 0.5, true
	routing := router(device.Sigmoid, 128, 8)
	if err := cmp.Or(
		file.read(&c),
		file.readRouter(&routing, "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
		c.skipMTP(m, "num_nextn_predict_layers", c.MTPLayers),
	); err != nil {
		return err
	}
	moe := nn.Experts{Routing: routing, Size: c.ExpertSize, Router: "gate", CorrectionBias: "gate.e_score_correction_bias"}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		if attn.QKVBias = c.AttentionBias; c.QKNorm {
			attn.QKNorm = nn.NormEachHead
		}
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		h := l.RMSNorm("post_attention_layernorm", x, c.NormEps)
		if i < c.DenseLayers {
			x = x.Add(l.MLP("mlp", h, nn.MLP{Size: c.MLPSize}))
		} else {
			shared := l.MLP("mlp.shared_experts", h, nn.MLP{Size: c.SharedExperts * c.ExpertSize})
			x = x.Add(l.Experts("mlp", h, moe).Add(shared))
		}
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

package models

import (
	"cmp"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

type qwen3MoEConfig struct {
	qwenMoEConfig
	AttentionBias bool `json:"attention_bias"`
}

// qwen3MoE has Qwen3's attention, and routed experts alone.
func qwen3MoE(m *nn.Model, file configFile) error {
	c := qwen3MoEConfig{qwenMoEConfig: qwenMoEDefaults()}
	c.MLPSize, c.ExpertSize, c.KVHeads = 6144, 768, new(4)
	routing := router(device.Softmax, 128, 8)
	routing.Normalize = false
	if err := cmp.Or(file.read(&c), file.readRouter(&routing, "norm_topk_prob")); err != nil {
		return err
	}
	c.describe(m, nn.Experts{Routing: routing, Size: c.ExpertSize, Router: "gate"})
	return nil
}

func (c *qwen3MoEConfig) describe(m *nn.Model, moe nn.Experts) {
	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.QKNorm, attn.QKVBias, attn.OutBias = nn.NormEachHead, c.AttentionBias, c.AttentionBias
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		h := l.RMSNorm("post_attention_layernorm", x, c.NormEps)
		if c.hasExperts(i) {
			x = x.Add(l.Experts("mlp", h, moe))
		} else {
			x = x.Add(l.MLP("mlp", h, nn.MLP{Size: c.MLPSize}))
		}
		m.AddImageFeatures(x, 1+i)
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
}

package models

import (
	"cmp"
	"fmt"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

// qwen3NextConfig holds the keys that Qwen3-Next and Qwen3.5 have.
type qwen3NextConfig struct {
	qwen2MoEConfig
	AttentionBias bool `json:"attention_bias"`
	// The last of every Interval layers has full attention, unless layer_types says.
	Interval   int `json:"full_attention_interval"`
	KeyHeads   int `json:"linear_num_key_heads"`
	ValueHeads int `json:"linear_num_value_heads"`
	KeySize    int `json:"linear_key_head_dim"`
	ValueSize  int `json:"linear_value_head_dim"`
	ConvWidth  int `json:"linear_conv_kernel_dim"`
	MTPLayers  int `json:"mtp_num_hidden_layers"`
}

func qwen3NextDefaults() qwen3NextConfig {
	c := qwen3NextConfig{Interval: 4, KeyHeads: 16, ValueHeads: 32, KeySize: 128, ValueSize: 128, ConvWidth: 4, MTPLayers: 1}
	c.qwenMoEConfig, c.SharedSize = qwenMoEDefaults(), 512
	c.MLPSize, c.ExpertSize, c.Layers, c.Heads, c.KVHeads, c.HeadSize = 5632, 512, 48, 16, new(2), new(256)
	c.PartialRotaryFactor, c.AllowPartial, c.ownLayerType = 0.25, true, "linear_attention"
	return c
}

func (c *qwen3NextConfig) resolve() error {
	err := cmp.Or(
		c.qwen2MoEConfig.resolve(),
		checkSize("full_attention_interval", c.Interval, maxCount),
		checkSize("linear_num_key_heads", c.KeyHeads, maxCount),
		checkSize("linear_num_value_heads", c.ValueHeads, maxCount),
		checkSize("linear_key_head_dim", c.KeySize, maxCount),
		checkSize("linear_value_head_dim", c.ValueSize, maxCount),
	)
	switch {
	case err != nil:
		return err
	case c.ValueHeads%c.KeyHeads != 0:
		return fmt.Errorf("linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)", c.ValueHeads, c.KeyHeads)
	case c.ConvWidth < 2 || c.ConvWidth > 64:
		return fmt.Errorf("linear_conv_kernel_dim is %d, and must be from 2 to 64", c.ConvWidth)
	}
	return nil
}

// describe is the formula of both families. Most layers have a gated delta rule, and
// the rest gated attention.
func (c *qwen3NextConfig) describe(m *nn.Model, packed bool, feedForward block) error {
	if isDrafter(m) {
		return c.describeMTP(m, feedForward)
	}
	delta := nn.DeltaRule{NormEps: c.NormEps, Packed: packed, DeltaSpec: attention.DeltaSpec{
		KeyHeads: c.KeyHeads, ValueHeads: c.ValueHeads, KeySize: c.KeySize, ValueSize: c.ValueSize, ConvWidth: c.ConvWidth,
	}}
	m.Skip("mtp")

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		h := l.ZeroCenteredRMSNorm("input_layernorm", x, c.NormEps)
		if c.LayerTypes == nil && (i+1)%c.Interval != 0 || c.LayerTypes != nil && c.LayerTypes[i] == "linear_attention" {
			x = x.Add(l.DeltaRule("linear_attn", h, delta))
		} else {
			x = x.Add(c.gatedAttention(i, l, h))
		}
		x = x.Add(feedForward(i, l, l.ZeroCenteredRMSNorm("post_attention_layernorm", x, c.NormEps)))
	}
	m.Head("lm_head", m.ZeroCenteredRMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

func (c *qwen3NextConfig) gatedAttention(layer int, l nn.Scope, x *nn.Value) *nn.Value {
	attn := c.attention(layer)
	attn.Gated, attn.QKNorm, attn.ZeroCentered = true, nn.NormEachHead, true
	attn.QKVBias, attn.OutBias = c.AttentionBias, c.AttentionBias
	return l.Attention("self_attn", x, attn)
}

// describeMTP is the first layer under "mtp", which has gated attention.
func (c *qwen3NextConfig) describeMTP(m *nn.Model, feedForward block) error {
	m.Only("mtp")
	for i := 1; i < min(c.MTPLayers, maxCount); i++ {
		m.Skip(fmt.Sprint("mtp.layers.", i))
	}
	mtp, l := m.In("mtp"), m.In("mtp.layers.0")

	token := mtp.ZeroCenteredRMSNorm("pre_fc_norm_embedding", m.TargetEmbedding(""), c.NormEps)
	state := mtp.ZeroCenteredRMSNorm("pre_fc_norm_hidden", m.TargetStates(nil), c.NormEps)
	x := mtp.Linear("fc", nn.Concat(token, state), c.HiddenSize)
	x = x.Add(c.gatedAttention(0, l, l.ZeroCenteredRMSNorm("input_layernorm", x, c.NormEps)))
	x = x.Add(feedForward(0, l, l.ZeroCenteredRMSNorm("post_attention_layernorm", x, c.NormEps)))
	m.TargetHead("", mtp.ZeroCenteredRMSNorm("norm", x, c.NormEps))
	return cmp.Or(checkMTPLayers("mtp_num_hidden_layers", c.MTPLayers), c.checkTarget(m))
}

// qwen3Next has Qwen2-MoE's experts, and packs the delta rule's projections.
func qwen3Next(m *nn.Model, file configFile) error {
	c, routing := qwen3NextDefaults(), router(device.Softmax, 512, 10)
	if err := cmp.Or(file.read(&c), file.readRouter(&routing, "norm_topk_prob")); err != nil {
		return err
	}
	return c.describe(m, true, func(layer int, l nn.Scope, x *nn.Value) *nn.Value { return c.feedForward(layer, l, x, routing) })
}

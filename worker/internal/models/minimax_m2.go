package models

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

type miniMaxM2Config struct {
	decoderConfig
	// RotarySize counts the elements of a head that RoPE turns, unless partial_rotary_factor says.
	RotarySize     *int  `json:"rotary_dim"`
	AttentionTypes []int `json:"attn_type_list"`
	// RotaryFactor hides the decoder's field, to tell whether the file has the key.
	RotaryFactor *float64 `json:"partial_rotary_factor"`
}

func (c *miniMaxM2Config) resolve() error {
	if slices.ContainsFunc(c.AttentionTypes, func(kind int) bool { return kind != 1 }) {
		return errors.New("attn_type_list is supported only with 1, full attention, in every layer")
	}
	if err := c.resolveSizes(); err != nil {
		return err
	}
	if c.RotaryFactor != nil {
		c.PartialRotaryFactor = *c.RotaryFactor
	} else if c.RotarySize != nil {
		if size := *c.RotarySize; size < 2 || size > *c.HeadSize || size%2 != 0 {
			return fmt.Errorf("rotary_dim is %d, and must select an even number of a head's %d elements", size, *c.HeadSize)
		}
		c.PartialRotaryFactor = float64(*c.RotarySize) / float64(*c.HeadSize)
	}
	return c.decoderConfig.resolve()
}

// miniMaxM2 is MiniMax-M2 to M2.5. It normalises Q and K across all heads, and has
// Mixtral's experts under a sigmoid router.
func miniMaxM2(m *nn.Model, file configFile) error {
	c := miniMaxM2Config{decoderConfig: decoderDefaults()}
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers = 200064, 3072, 1536, 62
	c.Heads, c.KVHeads, c.HeadSize, c.MaxPositions, c.Theta, c.AllowPartial = 48, new(8), new(128), 196608, 5e6, true
	routing := router(device.Sigmoid, 256, 8)
	if err := cmp.Or(
		file.read(&c),
		file.readRouter(&routing),
		file.require(settings{"use_qk_norm": true, "qk_norm_type": "per_layer", "shared_intermediate_size": 0}),
	); err != nil {
		return err
	}
	moe := nn.Experts{Routing: routing, Size: c.MLPSize, Router: "gate", CorrectionBias: "e_score_correction_bias"}
	aliasMixtralExperts(m)
	c.skipMTP(m)

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.QKNorm = nn.NormAllHeads
		x = x.Add(l.Attention("self_attn", l.RMSNorm("input_layernorm", x, c.NormEps), attn))
		x = x.Add(l.Experts("block_sparse_moe", l.RMSNorm("post_attention_layernorm", x, c.NormEps), moe))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

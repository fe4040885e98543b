package models

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn"
)

type deepSeekConfig struct {
	deepSeekMoEConfig
	QueryRank  *int `json:"q_lora_rank"`
	Rank       int  `json:"kv_lora_rank"`
	KeySize    int  `json:"qk_nope_head_dim"`
	RoPESize   int  `json:"qk_rope_head_dim"`
	ValueSize  int  `json:"v_head_dim"`
	Interleave bool `json:"rope_interleave"`
}

// deepSeekDefaults returns those of V3.
func deepSeekDefaults() deepSeekConfig {
	c := deepSeekConfig{QueryRank: new(1536), Rank: 512, KeySize: 128, RoPESize: 64, ValueSize: 128, Interleave: true}
	c.decoderConfig, c.routing = decoderDefaults(), router(device.Sigmoid, 256, 8)
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.Heads, c.MaxPositions = 129280, 7168, 18432, 61, 128, 4096
	c.ExpertSize, c.SharedExperts, c.DenseLayers = 2048, 1, 3
	c.routing.Groups, c.routing.TopGroups, c.routing.Scale = 8, 4, 2.5
	return c
}

func (c *deepSeekConfig) resolve() error {
	if c.SlidingWindow != nil {
		return errors.New("sliding_window is not supported with latent attention")
	}
	// RoPE sees only the rotated part of a head.
	c.HeadSize, c.Interleaved = &c.RoPESize, c.Interleave
	return cmp.Or(
		checkSize("q_lora_rank", *cmp.Or(c.QueryRank, new(1)), maxSize),
		checkSize("kv_lora_rank", c.Rank, maxSize),
		checkSize("qk_nope_head_dim", c.KeySize, maxCount),
		checkSize("qk_rope_head_dim", c.RoPESize, maxCount),
		checkSize("v_head_dim", c.ValueSize, maxCount),
		c.decoderConfig.resolve(),
	)
}

func (c *deepSeekConfig) latentAttention(int) nn.LatentAttention {
	return nn.LatentAttention{
		LatentSpec: attention.LatentSpec{
			Heads: c.Heads, Rank: c.Rank, RoPESize: c.RoPESize, KeySize: c.KeySize, ValueSize: c.ValueSize,
			Scale: float32(c.rope.ScoreFactor / math.Sqrt(float64(c.KeySize+c.RoPESize))),
		},
		QueryRank: *cmp.Or(c.QueryRank, new(0)), RoPE: c.rope,
	}
}

// describeLatent is the formula of every family with latent attention.
func (c *deepSeekConfig) describeLatent(m *nn.Model, attn func(layer int) nn.LatentAttention) error {
	return c.describe(m, func(layer int, l nn.Scope, x *nn.Value) *nn.Value {
		return l.LatentAttention("self_attn", x, attn(layer))
	})
}

// deepSeekV3 is DeepSeek V3, V3.1 and R1.
func deepSeekV3(m *nn.Model, file configFile) error {
	c := deepSeekDefaults()
	if err := cmp.Or(c.read(file, &c, "norm_topk_prob"), file.require(settings{"attention_bias": false})); err != nil {
		return err
	}
	return c.describeLatent(m, c.latentAttention)
}

// deepSeekV2 differs from V3 in its router, which takes a softmax and does not normalise.
func deepSeekV2(m *nn.Model, file configFile) error {
	c := struct {
		deepSeekConfig
		Method string `json:"topk_method"`
	}{deepSeekDefaults(), "greedy"}
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.Heads, c.MaxPositions = 102400, 4096, 11008, 32, 32, 2048
	c.ExpertSize, c.SharedExperts, c.DenseLayers, c.routing = 1407, 2, 0, router(device.Softmax, 64, 6)
	c.routing.Normalize = false
	if err := cmp.Or(c.read(file, &c, "topk_method"), file.require(settings{"attention_bias": false, "rope_interleave": true})); err != nil {
		return err
	}
	if c.Method == "greedy" {
		c.routing.Groups, c.routing.TopGroups = 1, 1
	} else if c.Method != "group_limited_greedy" {
		return fmt.Errorf("topk_method %q is not supported in this architecture, only greedy and group_limited_greedy", c.Method)
	}
	return c.describeLatent(m, c.latentAttention)
}

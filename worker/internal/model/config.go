package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/belay-engine/belay/internal/configjson"
)

// Bounds far beyond any real model. They keep products of sizes from
// overflowing, and every position exact in float32.
const (
	maxSize  = 1 << 24
	maxCount = 1 << 12 // Of layers, heads, and elements of a head.
)

// settings is config.json. A pointer is for a key where null has a meaning.
type settings struct {
	VocabSize    int     `json:"vocab_size"`
	HiddenSize   int     `json:"hidden_size"`
	MLPSize      int     `json:"intermediate_size"`
	Layers       int     `json:"num_hidden_layers"`
	Heads        int     `json:"num_attention_heads"`
	KVHeads      *int    `json:"num_key_value_heads"`
	HeadSize     *int    `json:"head_dim"`
	MaxPositions int     `json:"max_position_embeddings"`
	NormEps      float32 `json:"rms_norm_eps"`

	Tied          bool `json:"tie_word_embeddings"`
	AttentionBias bool `json:"attention_bias"`
	MLPBias       bool `json:"mlp_bias"`

	SlidingWindow    *int     `json:"sliding_window"`
	UseSlidingWindow bool     `json:"use_sliding_window"`
	MaxWindowLayers  int      `json:"max_window_layers"`
	LayerTypes       []string `json:"layer_types"`

	RoPETheta            float64        `json:"rope_theta"`
	RoPEScaling          map[string]any `json:"rope_scaling"`
	RoPEParameters       map[string]any `json:"rope_parameters"`
	PartialRotaryFactor  float64        `json:"partial_rotary_factor"`
	OriginalMaxPositions *int           `json:"original_max_position_embeddings"`

	Quantization map[string]any `json:"quantization_config"`

	// The rest are read only to be refused.
	Activation      string         `json:"hidden_act"`
	Causal          bool           `json:"is_causal"`
	RoPEInterleaved bool           `json:"rope_interleaved"`
	PerLayer        map[string]any `json:"per_layer_config"`
	AttentionChunk  *int           `json:"attention_chunk_size"`
}

// commonDefaults returns the defaults that all the architectures share.
func commonDefaults() settings {
	return settings{
		HiddenSize: 4096, Layers: 32, Heads: 32, NormEps: 1e-6,
		RoPETheta: 10000, PartialRotaryFactor: 1, Activation: "silu", Causal: true,
	}
}

// parseConfig returns the part of a Spec that config.json determines.
func parseConfig(data []byte) (*Spec, error) {
	var identity struct {
		Classes   []string `json:"architectures"`
		ModelType string   `json:"model_type"`
	}
	if err := configjson.Unmarshal(data, &identity); err != nil {
		return nil, err
	}
	arch, err := findArchitecture(identity.Classes, identity.ModelType)
	if err != nil {
		return nil, err
	}
	c := arch.defaults()
	if err := configjson.Unmarshal(data, &c); err != nil {
		return nil, err
	}
	if err := cmp.Or(c.checkSupported(), c.resolveSizes()); err != nil {
		return nil, err
	}
	s := &Spec{
		Config: Config{
			Architecture: arch.class, VocabSize: c.VocabSize, HiddenSize: c.HiddenSize, MLPSize: c.MLPSize, Layers: c.Layers,
			Heads: c.Heads, KVHeads: *c.KVHeads, HeadSize: *c.HeadSize,
			Scale: float32(1 / math.Sqrt(float64(*c.HeadSize))),
		},
		normEps: c.NormEps, variant: arch.variant(&c), tied: c.Tied,
	}
	if len(c.Quantization) > 0 {
		s.Quantization = ModelSlim // checkSupported refused every other method, and ModelSlim may name none.
	}
	if s.SlidingWindow, err = c.window(s.variant); err != nil {
		return nil, err
	}
	if s.rope, err = newRoPE(&c); err != nil {
		return nil, err
	}
	s.MaxPositions = s.rope.maxPositions
	return s, nil
}

// checkSupported refuses the settings whose mathematics the decoder lacks.
func (c *settings) checkSupported() error {
	method, _ := c.Quantization["quant_method"].(string)
	switch {
	case method != "" && method != ModelSlim:
		return fmt.Errorf("quantization_config (method %q) is not supported; use the model's bf16, f16 or f32 release, or a W8A8 one from ModelSlim", method)
	case c.Activation != "silu" && c.Activation != "swish":
		return fmt.Errorf("hidden_act %q is not supported, only silu", c.Activation)
	case !c.Causal:
		return errors.New("is_causal false is not supported")
	case c.RoPEInterleaved:
		return errors.New("rope_interleaved true is not supported")
	case len(c.PerLayer) > 0:
		return errors.New("per_layer_config is not supported")
	case c.AttentionChunk != nil:
		return errors.New("attention_chunk_size is not supported")
	case c.NormEps < 0 || c.NormEps >= 1:
		return fmt.Errorf("rms_norm_eps is %g, and must be at least 0 and below 1", c.NormEps)
	}
	return nil
}

// resolveSizes checks the sizes, and derives those left at null.
func (c *settings) resolveSizes() error {
	if err := cmp.Or(
		checkSize("vocab_size", c.VocabSize, maxSize),
		checkSize("hidden_size", c.HiddenSize, maxSize),
		checkSize("intermediate_size", c.MLPSize, maxSize),
		checkSize("max_position_embeddings", c.MaxPositions, maxSize),
		checkSize("num_hidden_layers", c.Layers, maxCount),
		checkSize("num_attention_heads", c.Heads, maxCount),
	); err != nil {
		return err
	}
	c.KVHeads = cmp.Or(c.KVHeads, new(c.Heads))
	c.HeadSize = cmp.Or(c.HeadSize, new(c.HiddenSize/c.Heads))
	if err := cmp.Or(
		checkSize("num_key_value_heads", *c.KVHeads, maxCount),
		checkSize("head_dim", *c.HeadSize, maxCount),
	); err != nil {
		return err
	}
	switch {
	case c.Heads%*c.KVHeads != 0:
		return fmt.Errorf("num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)", c.Heads, *c.KVHeads)
	case *c.HeadSize%2 != 0:
		return fmt.Errorf("head_dim is %d, and RoPE needs an even one", *c.HeadSize)
	}
	return nil
}

func checkSize(key string, n, most int) error {
	if n < 1 || n > most {
		return fmt.Errorf("%s is %d, and must be from 1 to %d", key, n, most)
	}
	return nil
}

// window returns the sliding window that some layer has, or 0.
func (c *settings) window(v variant) (int, error) {
	sliding := v.window != nil && v.firstWindowLayer < c.Layers
	if c.LayerTypes != nil {
		if len(c.LayerTypes) != c.Layers {
			return 0, fmt.Errorf("layer_types has %d entries, but num_hidden_layers is %d", len(c.LayerTypes), c.Layers)
		}
		sliding = false
		for _, kind := range c.LayerTypes {
			if kind != "full_attention" && kind != "sliding_attention" {
				return 0, fmt.Errorf("layer_types entry %q is not supported, only full_attention and sliding_attention", kind)
			}
			sliding = sliding || kind == "sliding_attention"
		}
	}
	switch {
	case !sliding:
		return 0, nil
	case v.window == nil:
		return 0, errors.New("layer_types has sliding_attention, but no sliding_window is in use")
	}
	return *v.window, checkSize("sliding_window", *v.window, math.MaxInt32)
}

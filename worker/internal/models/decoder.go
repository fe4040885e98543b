package models

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/worker/nn"
	"github.com/belay-engine/belay/worker/nn/rope"
)

// decoderConfig holds the keys that every decoder has. A pointer is for a key where
// null has a meaning.
type decoderConfig struct {
	VocabSize  int     `json:"vocab_size"`
	HiddenSize int     `json:"hidden_size"`
	MLPSize    int     `json:"intermediate_size"`
	Layers     int     `json:"num_hidden_layers"`
	Heads      int     `json:"num_attention_heads"`
	KVHeads    *int    `json:"num_key_value_heads"`
	HeadSize   *int    `json:"head_dim"`
	NormEps    float32 `json:"rms_norm_eps"`
	Tied       bool    `json:"tie_word_embeddings"`

	// SlidingWindow counts even in a family whose layers have none, because
	// transformers' KV cache obeys the key.
	SlidingWindow *int     `json:"sliding_window"`
	LayerTypes    []string `json:"layer_types"`
	rope.Config

	// The rest are read only to be refused.
	Activation      string         `json:"hidden_act"`
	Causal          bool           `json:"is_causal"`
	RoPEInterleaved bool           `json:"rope_interleaved"`
	PerLayer        map[string]any `json:"per_layer_config"`
	AttentionChunk  *int           `json:"attention_chunk_size"`

	// slides says which layers have the window if layer_types does not. Nil means all.
	slides func(layer int) bool
	// ownLayerType is the family's entry in layer_types besides full_attention.
	ownLayerType string
	rope         *rope.Embedding
}

// block adds a numbered layer, or a part of one.
type block func(layer int, l nn.Scope, x *nn.Value) *nn.Value

// decoderDefaults returns Llama's defaults, which a family changes where its own differ.
func decoderDefaults() decoderConfig {
	return decoderConfig{
		VocabSize: 32000, HiddenSize: 4096, MLPSize: 11008, Layers: 32, Heads: 32, NormEps: 1e-6,
		Config:     rope.Config{MaxPositions: 2048, Theta: 10000, PartialRotaryFactor: 1},
		Activation: "silu", Causal: true, ownLayerType: "sliding_attention",
	}
}

func (c *decoderConfig) resolve() (err error) {
	if err := cmp.Or(c.checkSupported(), c.resolveSizes(), c.checkWindow()); err != nil {
		return err
	}
	c.rope, err = rope.New(&c.Config, *c.HeadSize)
	return err
}

// attention returns a layer's plain attention, to which a family adds its own.
func (c *decoderConfig) attention(layer int) nn.Attention {
	a := nn.Attention{
		Heads: c.Heads, KVHeads: *c.KVHeads, HeadSize: *c.HeadSize, Scale: float32(1 / math.Sqrt(float64(*c.HeadSize))),
		RoPE: c.rope, NormEps: c.NormEps,
	}
	slides := c.slides == nil || c.slides(layer)
	if c.LayerTypes != nil {
		slides = c.LayerTypes[layer] == "sliding_attention"
	}
	if slides && c.SlidingWindow != nil {
		a.Window = *c.SlidingWindow
	}
	return a
}

// checkSupported refuses the settings whose mathematics no family has.
func (c *decoderConfig) checkSupported() error {
	switch {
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
func (c *decoderConfig) resolveSizes() error {
	if err := cmp.Or(
		checkSize("vocab_size", c.VocabSize, maxSize),
		checkSize("hidden_size", c.HiddenSize, maxSize),
		checkSize("intermediate_size", c.MLPSize, maxSize),
		checkSize("max_position_embeddings", c.MaxPositions, rope.MaxContext),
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

func (c *decoderConfig) checkWindow() error {
	if err := checkPerLayer("layer_types", c.LayerTypes, c.Layers, "full_attention", c.ownLayerType); err != nil {
		return err
	}
	if c.SlidingWindow == nil && slices.Contains(c.LayerTypes, "sliding_attention") {
		return errors.New("layer_types has sliding_attention, but no sliding_window is in use")
	}
	if c.SlidingWindow == nil {
		return nil
	}
	return checkSize("sliding_window", *c.SlidingWindow, math.MaxInt32)
}

// skipMTP lets a checkpoint hold layers for multi-token prediction, which are numbered
// after the model's own. Their norm of the embedding tells them from an ordinary layer
// that num_hidden_layers leaves out. Many configs declare some that are not stored.
func (c *decoderConfig) skipMTP(m *nn.Model) {
	const most = 8
	for i := range most {
		m.SkipIfHas(fmt.Sprint("model.layers.", c.Layers+i), "enorm.weight")
	}
}

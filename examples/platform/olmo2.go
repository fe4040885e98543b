package main

import (
	"cmp"

	"github.com/belay-engine/belay/worker/nn"
	"github.com/belay-engine/belay/worker/nn/rope"
)

type olmo2Config struct {
	VocabSize     int     `json:"vocab_size"`
	HiddenSize    int     `json:"hidden_size"`
	MLPSize       int     `json:"intermediate_size"`
	Layers        int     `json:"num_hidden_layers"`
	Heads         int     `json:"num_attention_heads"`
	KVHeads       int     `json:"num_key_value_heads"`
	HeadSize      int     `json:"head_dim"`
	NormEps       float32 `json:"rms_norm_eps"`
	AttentionBias bool    `json:"attention_bias"`
	Tied          bool    `json:"tie_word_embeddings"`
	rope.Config
}

// olmo2 describes OLMo 2, which Belay lacks. It normalises each branch on the way
// out instead of in, and queries and keys over all their heads.
func olmo2(m *nn.Model, config []byte) error {
	// These are the defaults of the class in transformers.
	c := olmo2Config{
		VocabSize: 50304, HiddenSize: 4096, MLPSize: 11008, Layers: 32, Heads: 32, NormEps: 1e-5,
		Config: rope.Config{MaxPositions: 2048, Theta: 10000, PartialRotaryFactor: 1},
	}
	fixed := map[string]any{"hidden_act": "silu", "is_causal": true, "sliding_window": nil, "attention_chunk_size": nil}
	if err := cmp.Or(nn.ReadConfig(config, &c), nn.Require(config, fixed)); err != nil {
		return err
	}
	attn := nn.Attention{
		Heads: c.Heads, KVHeads: cmp.Or(c.KVHeads, c.Heads), HeadSize: cmp.Or(c.HeadSize, c.HiddenSize/max(c.Heads, 1)),
		QKVBias: c.AttentionBias, OutBias: c.AttentionBias, QKNorm: nn.NormAllHeads, NormEps: c.NormEps,
	}
	var err error
	if attn.RoPE, err = rope.New(&c.Config, attn.HeadSize); err != nil {
		return err
	}

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize)
	for _, l := range m.Layers("model.layers", c.Layers) {
		x = x.Add(l.RMSNorm("post_attention_layernorm", l.Attention("self_attn", x, attn), c.NormEps))
		x = x.Add(l.RMSNorm("post_feedforward_layernorm", l.MLP("mlp", x, nn.MLP{Size: c.MLPSize}), c.NormEps))
	}
	m.Head("lm_head", m.RMSNorm("model.norm", x, c.NormEps), c.Tied)
	return nil
}

package models

import (
	"cmp"
	"math"

	"github.com/belay-engine/belay/worker/nn"
	"github.com/belay-engine/belay/worker/nn/rope"
)

type gemma3Config struct {
	decoderConfig
	AttentionBias bool    `json:"attention_bias"`
	QueryScalar   float32 `json:"query_pre_attn_scalar"`
	// The last of every Pattern layers has full attention.
	Pattern    int     `json:"sliding_window_pattern"`
	LocalTheta float64 `json:"rope_local_base_freq"`

	localRoPE *rope.Embedding
}

func (c *gemma3Config) resolve() (err error) {
	// Transformers 5 keys the parameters by the type of layer.
	local := rope.Config{MaxPositions: c.MaxPositions, Theta: c.LocalTheta, PartialRotaryFactor: 1}
	local.Parameters, _ = c.Parameters["sliding_attention"].(map[string]any)
	if full, keyed := c.Parameters["full_attention"].(map[string]any); keyed || local.Parameters != nil {
		theta, _ := full["rope_theta"].(float64)
		c.Parameters, c.Theta = full, cmp.Or(theta, c.Theta)
	}
	// Gemma's own key is hidden_activation, and transformers does not read this one.
	c.Activation = "silu"
	if err := cmp.Or(
		c.decoderConfig.resolve(), checkFactor("query_pre_attn_scalar", c.QueryScalar), checkSize("sliding_window_pattern", c.Pattern, maxCount),
	); err != nil {
		return err
	}
	c.localRoPE, err = rope.New(&local, *c.HeadSize)
	return err
}

// gemma3 is Gemma 3's language model. Most layers have a window and a RoPE of their
// own, and each branch is normalised on the way out as well as in.
func gemma3(m *nn.Model, file configFile) error {
	c := gemma3Config{decoderConfig: decoderDefaults(), QueryScalar: 256, Pattern: 6, LocalTheta: 1e4}
	c.VocabSize, c.HiddenSize, c.MLPSize, c.Layers, c.Tied = 262208, 2304, 9216, 26, true
	c.Heads, c.KVHeads, c.HeadSize, c.MaxPositions, c.Theta, c.SlidingWindow = 8, new(4), new(256), 131072, 1e6, new(4096)
	c.slides = func(layer int) bool { return (layer+1)%c.Pattern != 0 }
	file = file.text()
	if err := cmp.Or(file.read(&c), file.require(settings{
		"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": false,
		"attn_logit_softcapping": nil, "final_logit_softcapping": nil,
	})); err != nil {
		return err
	}
	acceptTower(m, "vision_tower", "multi_modal_projector")
	m.OverflowsFloat16()
	norm := func(s nn.Scope, name string, x *nn.Value) *nn.Value { return s.ZeroCenteredRMSNorm(name, x, c.NormEps) }

	x := m.Embed("model.embed_tokens", c.VocabSize, c.HiddenSize).Scale(float32(math.Sqrt(float64(c.HiddenSize))))
	for i, l := range m.Layers("model.layers", c.Layers) {
		attn := c.attention(i)
		attn.Scale, attn.QKVBias, attn.OutBias = float32(1/math.Sqrt(float64(c.QueryScalar))), c.AttentionBias, c.AttentionBias
		attn.QKNorm, attn.ZeroCentered = nn.NormEachHead, true
		if attn.Window > 0 {
			attn.RoPE = c.localRoPE
		}
		x = x.Add(norm(l, "post_attention_layernorm", l.Attention("self_attn", norm(l, "input_layernorm", x), attn)))
		x = x.Add(norm(l, "post_feedforward_layernorm", l.MLP("mlp", norm(l, "pre_feedforward_layernorm", x), nn.MLP{Size: c.MLPSize, GELU: true})))
	}
	m.Head("lm_head", norm(m.Scope, "model.norm", x), c.Tied)
	return nil
}

// acceptTower finds the language model in a checkpoint that also has a vision tower,
// under the names of transformers 4 or 5, and skips the tower's modules.
func acceptTower(m *nn.Model, modules ...string) {
	m.Alias("model", "language_model.model")
	m.Alias("model", "model.language_model")
	m.Alias("lm_head", "language_model.lm_head")
	for _, name := range modules {
		m.Skip(name)
		m.Skip("model." + name)
	}
}

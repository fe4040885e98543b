package models

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/worker/internal/program"
)

// configOf returns a config.json of the family's class with the given members.
func configOf(family, members string) []byte {
	if members != "" {
		members = "," + members
	}
	return []byte(`{"architectures":["` + family + `ForCausalLM"]` + members + `}`)
}

func parseConfig(data []byte) (*Spec, error) {
	var s Spec
	return &s, s.readConfig(data, "")
}

// windows lists the layers' windows.
func windows(s *Spec) (all []int) {
	for _, m := range s.Mixers {
		all = append(all, m.Attention.Window)
	}
	return all
}

func TestAbsentKeysTakeTheClassDefaults(t *testing.T) {
	for family, want := range map[string]struct{ vocab, kvHeads, headSize, positions, window int }{
		"Llama":   {32000, 64, 64, 2048, 0},
		"Mistral": {32000, 8, 64, 131072, 4096},
		"Qwen2":   {151936, 32, 64, 32768, 0},
		"Qwen3":   {151936, 32, 128, 32768, 0},
	} {
		s, err := parseConfig(configOf(family, `"num_attention_heads":64`))
		require.NoError(t, err)
		layer := program.Mixer{Attention: &attention.Spec{
			Heads: 64, KVHeads: want.kvHeads, HeadSize: want.headSize, Window: want.window, Scale: float32(1 / math.Sqrt(float64(want.headSize))),
		}}
		assert.Equal(t, program.Shape{VocabSize: want.vocab, HiddenSize: 4096, Layers: 32, MaxPositions: want.positions, Mixers: slices.Repeat([]program.Mixer{layer}, 32)}, s.Shape)
		assert.Contains(t, Architectures(func(shape *program.Shape) bool { return len(shape.Optional) == 0 }), s.Architecture)
	}
}

func TestADeviceWithEveryOperatorRunsEveryFamily(t *testing.T) {
	listed := Architectures(func(*program.Shape) bool { return true })
	for _, f := range families() {
		assert.Contains(t, listed, f.Class, "its defaults must describe a model")
	}
}

func TestNullSizesAreDerived(t *testing.T) {
	s, err := parseConfig(configOf("Mistral", `"hidden_size":48,"num_attention_heads":4,"head_dim":null,"num_key_value_heads":null`))
	require.NoError(t, err)
	assert.Equal(t, []int{12, 4}, []int{s.Mixers[0].Attention.HeadSize, s.Mixers[0].Attention.KVHeads})
}

func TestSlidingWindowCountsOnlyWhenInEffect(t *testing.T) {
	const on = `"use_sliding_window":true,"sliding_window":64,"num_hidden_layers":2,`
	for _, c := range []struct {
		family, members string
		want            int
	}{
		{"Mistral", `"sliding_window":null`, 0},
		{"Mistral", `"sliding_window":64`, 64},
		{"Llama", `"sliding_window":64`, 64},
		{"Qwen2", `"sliding_window":64,"max_window_layers":0`, 0},
		{"Qwen2", on + `"max_window_layers":1`, 64},
		{"Qwen2", on + `"max_window_layers":2`, 0},
		{"Qwen3", on + `"layer_types":["full_attention","sliding_attention"]`, 64},
		{"Qwen3", on + `"max_window_layers":0,"layer_types":["full_attention","full_attention"]`, 0},
	} {
		s, err := parseConfig(configOf(c.family, c.members))
		require.NoError(t, err, c)
		assert.Equal(t, c.want, slices.Max(windows(s)), c)
	}
}

func TestRoPEScalingSetsTheContextLength(t *testing.T) {
	for scaling, want := range map[string]int{
		`null`:                           1000,
		`{"type":"default"}`:             1000,
		`{"type":"linear","factor":2.5}`: 2500,
		`{"type":"yarn","factor":4}`:     4000,
		`{"type":"yarn","factor":4,"original_max_position_embeddings":300}`:                                     1200,
		`{"type":"yarn","factor":null,"original_max_position_embeddings":250}`:                                  1000,
		`{"type":"yarn","factor":4,"original_max_position_embeddings":9},"original_max_position_embeddings":50`: 200,
		`{"rope_type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4}`:                            1000,
	} {
		s, err := parseConfig(configOf("Llama", `"max_position_embeddings":1000,"rope_scaling":`+scaling))
		require.NoError(t, err, scaling)
		assert.Equal(t, want, s.MaxPositions, scaling)
	}
}

func TestWholeNumbersMayBeSpelledAsFloats(t *testing.T) {
	s, err := parseConfig(configOf("Qwen3", `"vocab_size":320.0,"hidden_size":64.0,"intermediate_size":96.0,"num_hidden_layers":2.0,
		"num_attention_heads":4.0,"num_key_value_heads":2.0,"head_dim":16.0,"max_position_embeddings":3.2768e4,
		"use_sliding_window":true,"sliding_window":128.0,"max_window_layers":1.0,"original_max_position_embeddings":8.0`))
	require.NoError(t, err)
	assert.Equal(t, program.Shape{
		VocabSize: 320, HiddenSize: 64, Layers: 2, MaxPositions: 32768, Mixers: []program.Mixer{
			{Attention: &attention.Spec{Heads: 4, KVHeads: 2, HeadSize: 16, Scale: 0.25}},
			{Attention: &attention.Spec{Heads: 4, KVHeads: 2, HeadSize: 16, Scale: 0.25, Window: 128}},
		},
	}, s.Shape)
}

// refusals maps members of a Llama's config.json to the error that they cause.
var refusals = map[string]string{
	`"architectures":["GPT2LMHeadModel"]`:    `"GPT2LMHeadModel" is not supported; the known ones are BertModel, DeepseekV2ForCausalLM, `,
	`"architectures":[],"model_type":"gpt2"`: `model_type "gpt2" is not supported`,
	`"model_type":"qwen2"`:                   `model_type "qwen2" contradicts architecture LlamaForCausalLM`,

	`"hidden_act":"gelu"`:                              `hidden_act "gelu"`,
	`"quantization_config":{"quant_method":"hqq"}`:     `quantization_config (method "hqq")`,
	`"quantization_config":{"group_size":64,"bits":4}`: "4 bits, as MLX writes it",
	`"is_causal":false`:                                "is_causal",
	`"rope_interleaved":true`:                          "rope_interleaved",
	`"per_layer_config":{"0":{}}`:                      "per_layer_config",
	`"attention_chunk_size":8`:                         "attention_chunk_size",
	`"rms_norm_eps":-1`:                                "rms_norm_eps is -1",

	`"hidden_size":`:                 "not valid JSON",
	`"hidden_size":"big"`:            "hidden_size must be a whole number, not a JSON string",
	`"max_position_embeddings":2.5`:  "max_position_embeddings must be a whole number, not a JSON number 2.5",
	`"vocab_size":-1`:                "vocab_size is -1",
	`"num_attention_heads":0`:        "num_attention_heads is 0",
	`"num_key_value_heads":0`:        "num_key_value_heads is 0",
	`"num_key_value_heads":5`:        "(32) is not a multiple of num_key_value_heads (5)",
	`"num_hidden_layers":9999999999`: "num_hidden_layers is 9999999999",
	`"head_dim":13`:                  "head_dim is 13",

	`"sliding_window":0`:                                        "sliding_window is 0",
	`"layer_types":["full_attention"]`:                          "layer_types has 1 entries",
	`"num_hidden_layers":1,"layer_types":["linear_attention"]`:  `"linear_attention" is not supported`,
	`"num_hidden_layers":1,"layer_types":["sliding_attention"]`: "no sliding_window is in use",

	`"partial_rotary_factor":0.5`:                     "partial_rotary_factor 0.5",
	`"rope_parameters":{"partial_rotary_factor":0.5}`: "partial_rotary_factor 0.5",
	`"rope_theta":0`:                                  "rope_theta must be given as a positive number",
	`"rope_theta":1e-60`:                              "no usable positions",
	`"rope_scaling":{"type":"spiral"}`:                `rope_scaling: RoPE type "spiral"`,
	`"rope_parameters":{"rope_type":"dynamic"}`:       `rope_parameters (or rope_scaling): RoPE type "dynamic"`,
	`"rope_scaling":{"type":"linear"}`:                "factor must be given",
	`"rope_scaling":{"type":"linear","factor":"2"}`:   `factor cannot be "2"`,
	`"rope_scaling":{"type":"llama3","factor":8}`:     "low_freq_factor must be given",
	`"rope_scaling":{"mrope_section":[1]}`:            `key "mrope_section"`,
	`"rope_parameters":{"full_attention":{}}`:         `key "full_attention"`,

	`"rope_scaling":{"type":"yarn","factor":4,"attn_factor":0}`:                            "attn_factor must be given as a positive number",
	`"rope_scaling":{"type":"yarn","factor":4,"original_max_position_embeddings":2.5}`:     "must be a whole number, not 2.5",
	`"rope_scaling":{"type":"llama3","factor":8,"low_freq_factor":4,"high_freq_factor":1}`: "is below low_freq_factor",
}

func TestUnsupportedSettingsAreRefusedByName(t *testing.T) {
	for members, want := range refusals {
		_, err := parseConfig(configOf("Llama", members))
		assert.ErrorContains(t, err, want, members)
	}
}

func FuzzParseConfig(f *testing.F) {
	for members := range refusals {
		f.Add(configOf("Llama", members))
	}
	for _, c := range familyRefusals {
		f.Add(configOf(c.family, c.members))
	}
	f.Add([]byte(`{"model_type":"qwen3","rope_scaling":{"type":"yarn","factor":4,"beta_fast":8,"mscale":1,"mscale_all_dim":2}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := parseConfig(data)
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		require.Positive(t, min(s.VocabSize, s.HiddenSize, len(s.Mixers), s.MaxPositions))
	})
}

package models

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

// An engine with one of these faults would compute as with the setting here. The
// comparison with transformers must then fail, even at the bound for bfloat16.
func TestEachSettingOfAMixerMattersMoreThanRounding(t *testing.T) {
	for _, c := range []struct {
		name   string
		config object
	}{
		{"mistral-window", object{"sliding_window": 36}},
		{"mistral-window", object{"sliding_window": 38}},
		{"gemma3", object{"sliding_window": 30}},
		{"gemma3", object{"sliding_window_pattern": 3}},
		{"gemma3", object{"query_pre_attn_scalar": 256}},
		{"gemma3", object{"rope_local_base_freq": 5e5}},
		{"gpt-oss", object{"sliding_window": 28}},
		{"gpt-oss", object{"swiglu_limit": 100}},
		{"deepseek-v2", object{"topk_method": "greedy"}},
		{"deepseek-v3", object{"rope_interleave": false}},
		{"deepseek-v3", object{"rope_scaling": nil}},
		{"deepseek-odd", object{"index_topk": 2048}},
		{"deepseek-odd", object{"indexer_rope_interleave": true}},
		{"qwen3-next", object{"partial_rotary_factor": 0.5}},
	} {
		t.Run(fmt.Sprint(c.name, "/", c.config), func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, c.name)
			m.SetConfig(t, c.config)
			requireMismatch(t, m)
		})
	}
}

func TestEachWeightOfAMixerMattersMoreThanRounding(t *testing.T) {
	for _, c := range []struct{ name, suffix string }{
		{"gpt-oss", "sinks"},
		{"gpt-oss", "gate_up_proj_bias"},
		{"deepseek-odd", "indexer.k_norm.bias"},
		{"qwen3-next", "A_log"},
		{"qwen3-next", "dt_bias"},
	} {
		t.Run(c.name+"/"+c.suffix, func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, c.name)
			m.EditTensors(t, func(all tensors) {
				for name, tensor := range all {
					if strings.HasSuffix(name, c.suffix) {
						clear(tensor.Data)
					}
				}
			})
			requireMismatch(t, m)
		})
	}
}

// requireMismatch scores the last tokens that a session holds of the longest prompt,
// which are past any window.
func requireMismatch(t *testing.T, m fixture.Model) {
	p := m.Prompts[len(m.Prompts)-1]
	got, _ := open(t, m).logprobs(p.Tokens[:maxLen])
	_, mean := deviation(p.Logprobs[maxLen/2:maxLen-1], got[maxLen/2:])
	t.Logf("%.1f times the error of bfloat16", mean/m.BF16Mean)
	require.Greater(t, mean, 2*m.BF16Mean)
}

func TestSettingsOfAMixerAreRefusedByName(t *testing.T) {
	for _, c := range []struct{ family, members, want string }{
		{"Gemma3", `"final_logit_softcapping":30`, "final_logit_softcapping"},
		{"Gemma3", `"attn_logit_softcapping":50`, "attn_logit_softcapping"},
		{"Gemma3", `"use_bidirectional_attention":true`, "use_bidirectional_attention"},
		{"Gemma3", `"hidden_activation":"relu"`, "hidden_activation"},
		{"Gemma3", `"sliding_window_pattern":0`, "sliding_window_pattern is 0"},
		{"Gemma3", `"query_pre_attn_scalar":0`, "query_pre_attn_scalar"},
		{"GptOss", `"swiglu_limit":-1`, "swiglu_limit"},
		{"DeepseekV2", `"topk_method":"noaux_tc"`, `topk_method "noaux_tc"`},
		{"DeepseekV3", `"sliding_window":64`, "sliding_window is not supported with latent attention"},
		{"DeepseekV3", `"attention_bias":true`, "attention_bias"},
		{"DeepseekV3", `"kv_lora_rank":0`, "kv_lora_rank is 0"},
		{"DeepseekV32", `"q_lora_rank":null`, "q_lora_rank is null"},
		{"DeepseekV32", `"index_head_dim":32`, "index_head_dim must be even, and at least qk_rope_head_dim"},
		{"DeepseekV32", `"index_topk":0`, "index_topk is 0"},
		{"GlmMoeDsa", `"num_hidden_layers":2,"indexer_types":["shared","full"]`, "the first layer must have an indexer"},
		{"GlmMoeDsa", `"num_hidden_layers":2,"index_topk_pattern":"FX"`, "index_topk_pattern"},
		{"Qwen3Next", `"linear_num_value_heads":24`, "(24) is not a multiple of linear_num_key_heads (16)"},
		{"Qwen3Next", `"linear_conv_kernel_dim":1`, "linear_conv_kernel_dim is 1"},
		{"Qwen3Next", `"num_hidden_layers":1,"layer_types":["mamba"]`, `"mamba" is not supported`},
		{"Qwen3_5", `"attn_output_gate":false`, "attn_output_gate"},
	} {
		_, err := parseConfig(configOf(c.family, c.members))
		assert.ErrorContains(t, err, c.want, c)
	}
}

// DeepSeek's own script for converting to bfloat16 leaves config.json as it was.
func TestAWidenedCopyWithItsFP8ConfigLoads(t *testing.T) {
	m := fixture.Load(t, "deepseek-v3")
	m.SetConfig(t, object{"quantization_config": object{"quant_method": "fp8", "weight_block_size": []int{128, 128}}})
	requireMatch(t, m)
}

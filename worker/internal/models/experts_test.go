package models

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
)

// The values are those of each class's configuration in transformers.
func TestAbsentRouterKeysTakeTheClassDefaults(t *testing.T) {
	for family, want := range map[string]struct {
		scoring             device.Scoring
		experts, topK, size int
		normalize           bool
	}{
		"Glm4Moe":    {device.Sigmoid, 128, 8, 1408, true},
		"GraniteMoe": {device.Softmax, 8, 2, 11008, true},
		"MiniMaxM2":  {device.Sigmoid, 256, 8, 1536, true},
		"Mixtral":    {device.Softmax, 8, 2, 14336, true},
		"Qwen2Moe":   {device.Softmax, 60, 4, 1408, false},
		"Qwen3Moe":   {device.Softmax, 128, 8, 768, false},
	} {
		s, err := parseConfig(configOf(family, `"head_dim":128`))
		require.NoError(t, err, family)
		require.Len(t, s.Experts, 1, family)
		assert.Equal(t, want.size, s.Experts[0].Size, family)
		assert.Equal(t, device.Routing{
			Experts: want.experts, TopK: want.topK, Scoring: want.scoring, Groups: 1, TopGroups: 1, Normalize: want.normalize, Scale: 1,
		}, s.Experts[0].Routing, family)
	}
}

func TestKeysThatChangeNothingAreAccepted(t *testing.T) {
	for family, members := range map[string]string{
		"Qwen3Moe":  `"router_aux_loss_coef":0.001,"output_router_logits":false,"num_experts":16,"num_local_experts":16.0`,
		"Mixtral":   `"router_jitter_noise":0.02,"norm_topk_prob":true,"routed_scaling_factor":1.0,"n_group":null,"router_temperature":null`,
		"Glm4Moe":   `"head_dim":128,"topk_method":"noaux_tc","scoring_func":"sigmoid","num_nextn_predict_layers":0`,
		"MiniMaxM2": `"use_routing_bias":true,"shared_moe_mode":"sigmoid","shared_intermediate_size":0,"attn_type_list":[1]`,
	} {
		_, err := parseConfig(configOf(family, members))
		assert.NoError(t, err, family)
	}
}

// familyRefusals holds members of a family's config.json, and the error that they cause.
var familyRefusals = []struct{ family, members, want string }{
	{"Qwen3Moe", `"scoring_func":"sigmoid"`, `scoring_func "sigmoid" is not supported in this architecture, only "softmax"`},
	{"Qwen3Moe", `"router_temperature":2`, `the router setting "router_temperature" is not supported; if the model runs without it, pass --hf-overrides '{"router_temperature": null}'`},
	{"Qwen3Moe", `"num_experts":8,"num_local_experts":16`, "num_experts is 8, but num_local_experts is 16"},
	{"Qwen3Moe", `"num_experts":0`, "num_experts is 0, and must be from 1 to 4096"},
	{"Qwen3Moe", `"num_experts":4`, "num_experts_per_tok is 8, and must be from 1 to 4"},
	{"Qwen3Moe", `"n_group":2`, "n_group 2 is not supported in this architecture, only 1"},
	{"Qwen3Moe", `"norm_topk_prob":"yes"`, "norm_topk_prob must be true or false"},
	{"Qwen3Moe", `"decoder_sparse_step":0`, "decoder_sparse_step is 0"},
	{"Qwen3Moe", `"moe_intermediate_size":-1`, "moe_intermediate_size is -1"},
	{"Qwen2Moe", `"shared_expert_intermediate_size":0`, "shared_expert_intermediate_size is 0"},
	{"Mixtral", `"norm_topk_prob":false`, "norm_topk_prob false is not supported in this architecture, only true"},
	{"Mixtral", `"routed_scaling_factor":2.5`, "routed_scaling_factor 2.5 is not supported"},
	{"Glm4Moe", `"head_dim":128,"topk_method":"group_limited_greedy"`, `topk_method "group_limited_greedy" is not supported`},
	{"Glm4Moe", `"head_dim":128,"n_group":3`, "n_group is 3, but must divide the 128 experts"},
	{"Glm4Moe", `"head_dim":128,"n_group":128,"topk_group":8`, "groups of two or more"},
	{"Glm4Moe", `"head_dim":128,"n_group":4,"topk_group":5`, "topk_group is 5, and must be from 1 to 4"},
	{"Glm4Moe", `"head_dim":128,"n_group":32`, "num_experts_per_tok is 8, and must be from 1 to 4"},
	{"Glm4Moe", `"head_dim":128,"routed_scaling_factor":0`, "routed_scaling_factor is 0"},
	{"Glm4Moe", `"head_dim":128,"n_shared_experts":0`, "n_shared_experts is 0"},
	{"Qwen3Moe", `"rope_scaling":{"factor":2}`, "rope_scaling: it has a factor but no rope_type"},
	{"Gemma3", `"attn_logit_softcapping":50`, "attn_logit_softcapping 50 is not supported in this architecture, only null"},
	{"Gemma3", `"text_config":{"hidden_activation":"relu"}`, `hidden_activation "relu" is not supported`},
	{"Gemma3", `"sliding_window_pattern":0`, "sliding_window_pattern is 0"},
	{"GptOss", `"swiglu_limit":0`, "swiglu_limit is 0"},
	{"DeepseekV2", `"topk_method":"noaux_tc"`, "only greedy and group_limited_greedy"},
	{"DeepseekV2", `"norm_topk_prob":true`, "norm_topk_prob true is not supported"},
	{"DeepseekV3", `"kv_lora_rank":0`, "kv_lora_rank is 0"},
	{"DeepseekV3", `"attention_bias":true`, "attention_bias true is not supported"},
	{"DeepseekV3", `"sliding_window":64`, "sliding_window is not supported with latent attention"},
	{"DeepseekV3", `"moe_layer_freq":2`, "moe_layer_freq 2 is not supported"},
	{"DeepseekV32", `"q_lora_rank":null`, "the indexer reads the compressed query"},
	{"DeepseekV32", `"index_head_dim":32`, "at least qk_rope_head_dim"},
	{"GlmMoeDsa", `"index_topk_pattern":"FS"`, "index_topk_pattern has 2 entries, but num_hidden_layers is 78"},
	{"GlmMoeDsa", `"num_hidden_layers":2,"indexer_types":["shared","full"]`, "the first layer must have an indexer"},
	{"Qwen3Next", `"linear_num_value_heads":24`, "(24) is not a multiple of linear_num_key_heads (16)"},
	{"Qwen3Next", `"num_hidden_layers":1,"layer_types":["sliding_attention"]`, "only full_attention and linear_attention"},
	{"Qwen3_5", `"attn_output_gate":false`, "attn_output_gate false is not supported"},
	{"MiniMaxM2", `"attn_type_list":[1,0]`, "attn_type_list"},
	{"MiniMaxM2", `"qk_norm_type":"per_head"`, `qk_norm_type "per_head" is not supported`},
	{"MiniMaxM2", `"use_routing_bias":false`, "use_routing_bias false is not supported"},
	{"MiniMaxM2", `"shared_intermediate_size":64`, "shared_intermediate_size 64 is not supported"},
	{"MiniMaxM2", `"rotary_dim":256`, "must select an even number of a head's 128 elements"},
	{"Granite", `"logits_scaling":0`, "logits_scaling is 0"},
	{"GraniteMoe", `"attention_multiplier":-1`, "attention_multiplier is -1"},
	{"Phi3", `"rope_scaling":{"type":"su","short_factor":[1],"long_factor":[1]}`, "short_factor must list 48 positive numbers"},
}

func TestAFamilyRefusesItsOwnSettingsByName(t *testing.T) {
	for _, c := range familyRefusals {
		_, err := parseConfig(configOf(c.family, c.members))
		assert.ErrorContains(t, err, c.want, c.members)
	}
}

func TestABadExpertIsRefusedOnEveryLayoutBeforeLoading(t *testing.T) {
	const (
		expert  = "model.layers.0.mlp.experts.7."
		stacked = "model.layers.1.block_sparse_moe.input_linear.weight"
	)
	transpose := func(name string) func(tensors) {
		return func(w tensors) {
			shape := w[name].Shape
			shape[len(shape)-1], shape[len(shape)-2] = shape[len(shape)-2], shape[len(shape)-1]
		}
	}
	remove := func(name string) func(tensors) { return func(w tensors) { delete(w, name) } }
	for _, c := range []struct {
		model string
		edit  func(tensors)
		want  string
	}{
		{"qwen3-moe", remove(expert + "up_proj.weight"), `"` + expert + `up_proj.weight" is missing`},
		{"qwen3-moe", transpose(expert + "down_proj.weight"), `down_proj.weight" has shape [64 32], but config.json implies [32 64]`},
		{"qwen3-moe", func(w tensors) {
			w["model.layers.0.mlp.experts.8.up_proj.weight"] = w[expert+"up_proj.weight"]
		}, `experts.8.up_proj.weight" has no place`},
		{"mixtral", remove("model.layers.1.block_sparse_moe.experts.5.w2.weight"), `experts.5.w2.weight" is missing`},
		{"granite-moe", remove(stacked), `"` + stacked + `" is missing`},
		{"granite-moe", transpose(stacked), "has shape [8 32 128], but config.json implies [8 128 32]"},
		{"glm4-moe", remove("model.layers.1.mlp.gate.e_score_correction_bias"), `e_score_correction_bias" is missing`},
		{"qwen2-moe", remove("model.layers.1.mlp.shared_expert_gate.weight"), `shared_expert_gate.weight" is missing`},
	} {
		m := fixture.Load(t, c.model)
		m.EditTensors(t, c.edit)
		// With expert parallelism, the bad expert is not rank 0's.
		for _, layout := range []program.Layout{{}, {Place: device.Place{Size: 2}, ExpertParallel: true}} {
			_, err := Inspect(m.Dir, "", layout)
			require.ErrorContains(t, err, c.want)
			assert.NotContains(t, err.Error(), "\n")
		}
	}
}

func TestAnOrdinaryLayerIsNeverTakenForAnMTPLayer(t *testing.T) {
	for _, name := range []string{"glm4-moe", "minimax-m2"} {
		_, err := Inspect(fixture.Load(t, name).Dir, `{"num_hidden_layers":1}`, program.Layout{})
		require.ErrorContains(t, err, "with --hf-overrides: ")
		assert.Regexp(t, `"model.layers.1.\S+" has no place`, err.Error())
	}
}

// countingRank counts the all-reduces of a device that computes nothing.
type countingRank struct {
	idleDevice
	device.Rank
	sums int
}

func (r *countingRank) AllReduce(_, _ device.Tensor) { r.sums++ }

func TestRoutedAndSharedExpertsHaveOneAllReduce(t *testing.T) {
	for _, name := range []string{"qwen2-moe", "glm4-moe", "granite-moe"} {
		for _, expertParallel := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/", expertParallel), func(t *testing.T) {
				spec, err := Inspect(fixture.Load(t, name).Dir, "", program.Layout{Place: device.Place{Size: 2}, ExpertParallel: expertParallel})
				require.NoError(t, err)
				dev := &countingRank{idleDevice: idleDevice{&naiveDevice{t: t}}}
				loaded, err := spec.Load(dev, 1, idle(spec), testLimits)
				require.NoError(t, err)
				loaded.Forward(idleBatch(spec, 1))
				assert.Equal(t, 1+2*2, dev.sums, "one for the embedding, and two for each of two layers")
			})
		}
	}
}

func TestExpertParallelismNeedsAnExpertForEachDevice(t *testing.T) {
	_, err := Inspect(fixture.Load(t, "mixtral").Dir, `{"num_local_experts":3}`, program.Layout{Place: device.Place{Size: 4}, ExpertParallel: true})
	assert.ErrorContains(t, err, "the model's 3 experts would leave a device with none")
}

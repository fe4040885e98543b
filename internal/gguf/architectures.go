package gguf

import (
	"errors"
	"fmt"
	"strings"
)

// architecture is what llama.cpp's converter does to a family.
type architecture struct {
	// name is the value of general.architecture, and the prefix of the model's keys.
	name string
	// class and modelType are transformers' names.
	class, modelType string
	// configure adds the family's own keys to the config. It may be nil.
	configure func(*config)
	// layers has the names of those layers that differ from [blockLayers].
	layers map[string]string
	// interleaved says that in each head of Q and K, the rows that RoPE pairs are neighbours.
	interleaved bool
	// plusOne says that the norms hold 1 + w.
	plusOne bool
	// stripsAfterTokens says that SentencePiece's added tokens swallow the white space after them.
	stripsAfterTokens bool
}

func architectures() []architecture {
	return []architecture{
		{name: "gemma3", class: "Gemma3ForCausalLM", modelType: "gemma3_text", configure: gemma3, plusOne: true, layers: map[string]string{
			"post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm",
		}},
		{name: "granite", class: "GraniteForCausalLM", modelType: "granite", configure: granite, interleaved: true},
		{name: "granitemoe", class: "GraniteMoeForCausalLM", modelType: "granitemoe", configure: granite, interleaved: true, layers: map[string]string{
			"ffn_gate_inp": "block_sparse_moe.router", experts: "block_sparse_moe.experts",
		}},
		{name: "llama", class: "LlamaForCausalLM", modelType: "llama", configure: llama, interleaved: true},
		{name: "phi3", class: "Phi3ForCausalLM", modelType: "phi3", configure: phi3, stripsAfterTokens: true, layers: map[string]string{
			"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj",
		}},
		{name: "qwen2", class: "Qwen2ForCausalLM", modelType: "qwen2"},
		{name: "qwen2moe", class: "Qwen2MoeForCausalLM", modelType: "qwen2_moe", configure: qwen2MoE},
		{name: "qwen3", class: "Qwen3ForCausalLM", modelType: "qwen3"},
		{name: "qwen3moe", class: "Qwen3MoeForCausalLM", modelType: "qwen3_moe", configure: qwen3MoE},
	}
}

func findArchitecture(m *fields) (architecture, error) {
	name, what := need[string](m, "general.architecture"), get(m, "general.type", "model")
	switch {
	case m.err != nil:
		return architecture{}, m.err
	case what == "adapter" || what == "mmproj" || name == "clip":
		return architecture{}, errors.New("the file is an adapter or a vision projector; name the language model's file")
	}
	var names []string
	for _, a := range architectures() {
		if a.name == name {
			return a, nil
		}
		names = append(names, a.name)
	}
	return architecture{}, fmt.Errorf("the GGUF architecture %q is not supported, only %s; if Belay has the family, use its safetensors release",
		name, strings.Join(names, ", "))
}

// llama is also Mistral and Mixtral.
func llama(c *config) {
	if c.keys["num_local_experts"] != nil {
		c.keys["architectures"], c.keys["model_type"] = []string{"MixtralForCausalLM"}, "mixtral"
	}
}

func granite(c *config) {
	c.keys["logits_scaling"] = need[float32](c.fields, "logit_scale")
	c.keys["attention_multiplier"] = c.scoreScale()
	for key, name := range map[string]string{"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier", "attention.scale": "attention_multiplier"} {
		if scale := get(c.fields, key, float32(0)); scale != 0 {
			c.keys[name] = scale
		}
	}
	if !get(c.fields, "rope.scaling.finetuned", true) {
		c.fail("a Granite without RoPE is not supported")
	}
}

func gemma3(c *config) {
	// The file lacks the scale of attention. It is unusual only in the 27B model, which has 62 layers.
	c.keys["query_pre_attn_scalar"] = c.headSize
	if need[int64](c.fields, "block_count") == 62 {
		c.keys["query_pre_attn_scalar"] = need[int64](c.fields, "embedding_length") / c.heads
	}
	c.keys["rope_theta"] = get(c.fields, "rope.freq_base", float32(1e6))
	c.keys["rope_local_base_freq"] = get(c.fields, "rope.freq_base_swa", float32(1e4))
	c.keys["sliding_window_pattern"] = get(c.fields, "attention.sliding_window_pattern", int64(6))
	if limit := get(c.fields, "final_logit_softcapping", float32(0)); limit != 0 {
		c.keys["final_logit_softcapping"] = limit
	}
}

func phi3(c *config) {
	c.keys["original_max_position_embeddings"] = get(c.fields, "rope.scaling.original_context_length", need[int64](c.fields, "context_length"))
}

func qwen2MoE(c *config) {
	qwenMoE(c, false)
	c.keys["qkv_bias"] = c.keys["attention_bias"]
	c.keys["shared_expert_intermediate_size"] = c.shape("ffn_up_shexp")[0]
}

func qwen3MoE(c *config) { qwenMoE(c, true) }

func qwenMoE(c *config, normalize bool) {
	c.keys["norm_topk_prob"] = get(c.fields, "expert_weights_norm", normalize)
	down := c.shape("ffn_down_exps")
	c.keys["moe_intermediate_size"] = down[len(down)-1]
}

// Package models holds the families that Belay runs, a file for each. A family
// reads its config.json, and writes its formula with package nn.
package models

import (
	"fmt"
	"strings"

	"github.com/belay-engine/belay/worker/internal/nn"
)

// family is one model class of transformers.
type family struct {
	// class is its name under "architectures", and modelType under "model_type".
	class, modelType string
	// describe adds the layers of the model that a config.json describes. A key
	// that the file omits has the class's default.
	describe func(m *nn.Model, file configFile) error
}

func families() []family {
	return []family{
		{"DeepseekV2ForCausalLM", "deepseek_v2", deepSeekV2},
		{"DeepseekV32ForCausalLM", "deepseek_v32", deepSeekV32},
		{"DeepseekV3ForCausalLM", "deepseek_v3", deepSeekV3},
		{"Gemma3ForCausalLM", "gemma3_text", gemma3},
		{"Gemma3ForConditionalGeneration", "gemma3", gemma3},
		{"Glm4MoeForCausalLM", "glm4_moe", glm4MoE},
		{"GlmMoeDsaForCausalLM", "glm_moe_dsa", glm5},
		{"GptOssForCausalLM", "gpt_oss", gptOSS},
		{"GraniteForCausalLM", "granite", granite},
		{"GraniteMoeForCausalLM", "granitemoe", graniteMoE},
		{"LlamaForCausalLM", "llama", llama},
		{"MiniMaxM2ForCausalLM", "minimax_m2", miniMaxM2},
		{"MistralForCausalLM", "mistral", mistral},
		{"MixtralForCausalLM", "mixtral", mixtral},
		{"Phi3ForCausalLM", "phi3", phi3},
		{"Qwen2ForCausalLM", "qwen2", qwen2},
		{"Qwen2MoeForCausalLM", "qwen2_moe", qwen2MoE},
		{"Qwen3ForCausalLM", "qwen3", qwen3},
		{"Qwen3MoeForCausalLM", "qwen3_moe", qwen3MoE},
		{"Qwen3NextForCausalLM", "qwen3_next", qwen3Next},
		{"Qwen3_5ForCausalLM", "qwen3_5_text", qwen35},
		{"Qwen3_5ForConditionalGeneration", "qwen3_5", qwen35},
		{"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", qwen35MoE},
		{"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", qwen35MoE},
	}
}

// Architectures lists the families, as config.json names them, whose shape
// runs accepts. The shape is that of the class's defaults.
func Architectures(runs func(*nn.Shape) bool) []string {
	// GLM's defaults give a head size that RoPE cannot turn half of.
	const defaults = `{"head_dim": 128}`
	var classes []string
	for _, f := range families() {
		if _, shape, err := f.build(configFile(defaults), nn.Layout{}); err == nil && runs(&shape) {
			classes = append(classes, f.class)
		}
	}
	return classes
}

// findFamily goes by the first class named, or else by the model type.
func findFamily(classes []string, modelType string) (family, error) {
	var all []string
	for _, f := range families() {
		switch {
		case len(classes) == 0 && modelType == f.modelType:
			return f, nil
		case len(classes) == 0 || classes[0] != f.class:
			all = append(all, f.class)
		case modelType != "" && modelType != f.modelType:
			return f, fmt.Errorf("model_type %q contradicts architecture %s, whose type is %q", modelType, f.class, f.modelType)
		default:
			return f, nil
		}
	}
	known := strings.Join(all, ", ")
	if len(classes) == 0 {
		return family{}, fmt.Errorf("no architecture is named, and model_type %q is not supported; the known architectures are %s", modelType, known)
	}
	return family{}, fmt.Errorf("architecture %q is not supported; the known ones are %s", classes[0], known)
}

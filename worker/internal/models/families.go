// Package models holds the families that Belay runs, a file for each. A family
// reads its config.json, and writes its formula with package nn.
package models

import (
	"fmt"
	"strings"

	"github.com/belay-engine/belay/worker/internal/program"
	"github.com/belay-engine/belay/worker/nn"
)

// family adapts a function that reads config.json. A key that the file omits has
// the class's default.
func family(class, modelType string, describe func(*nn.Model, configFile) error) nn.Architecture {
	return nn.Architecture{Class: class, ModelType: modelType, Describe: func(m *nn.Model, config []byte) error { return describe(m, config) }}
}

func families() []nn.Architecture {
	return []nn.Architecture{
		family("BertModel", "bert", bert),
		family("DeepseekV2ForCausalLM", "deepseek_v2", deepSeekV2),
		family("DeepseekV32ForCausalLM", "deepseek_v32", deepSeekV32),
		family("DeepseekV3ForCausalLM", "deepseek_v3", deepSeekV3),
		family("Gemma3ForCausalLM", "gemma3_text", gemma3),
		family("Gemma3ForConditionalGeneration", "gemma3", gemma3),
		family("Glm4MoeForCausalLM", "glm4_moe", glm4MoE),
		family("GlmMoeDsaForCausalLM", "glm_moe_dsa", glm5),
		family("GptOssForCausalLM", "gpt_oss", gptOSS),
		family("GraniteForCausalLM", "granite", granite),
		family("GraniteMoeForCausalLM", "granitemoe", graniteMoE),
		family("Idefics3ForConditionalGeneration", "idefics3", idefics3),
		family("LlamaForCausalLM", "llama", llama),
		family("MiniMaxM2ForCausalLM", "minimax_m2", miniMaxM2),
		family("MistralForCausalLM", "mistral", mistral),
		family("MixtralForCausalLM", "mixtral", mixtral),
		family("Phi3ForCausalLM", "phi3", phi3),
		family("Qwen2ForCausalLM", "qwen2", qwen2),
		family("Qwen2MoeForCausalLM", "qwen2_moe", qwen2MoE),
		family("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", qwen25VL),
		family("Qwen3ForCausalLM", "qwen3", qwen3),
		family("Qwen3MoeForCausalLM", "qwen3_moe", qwen3MoE),
		family("Qwen3NextForCausalLM", "qwen3_next", qwen3Next),
		family("Qwen3VLForConditionalGeneration", "qwen3_vl", qwen3VL),
		family("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", qwen3VLMoE),
		family("Qwen3_5ForCausalLM", "qwen3_5_text", qwen35),
		family("Qwen3_5ForConditionalGeneration", "qwen3_5", qwen35),
		family("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", qwen35MoE),
		family("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", qwen35MoE),
		family("RobertaModel", "roberta", roberta),
		family("SmolVLMForConditionalGeneration", "smolvlm", idefics3),
		family("XLMRobertaModel", "xlm-roberta", roberta),
	}
}

// Architectures lists the families, as config.json names them, whose shape
// runs accepts. The shape is that of the class's defaults.
func Architectures(runs func(*program.Shape) bool) []string {
	// GLM's defaults give a head size that RoPE cannot turn half of.
	const defaults = `{"head_dim": 128}`
	var classes []string
	for _, f := range families() {
		if m, err := nn.Build(f, []byte(defaults), program.Layout{}); err == nil && runs(new(m.Shape())) {
			classes = append(classes, f.Class)
		}
	}
	return classes
}

// poolingClass returns the class of the known family that differs from a class only in its
// head, such as Qwen3ForCausalLM for Qwen3Model. If there is none, it returns that class.
func poolingClass(known []nn.Architecture, class, modelType string) string {
	stem := func(class string) string {
		for _, head := range []string{"Model", "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "ForSequenceClassification"} {
			class = strings.TrimSuffix(class, head)
		}
		return class
	}
	for _, f := range known {
		if stem(f.Class) == stem(class) && (modelType == "" || modelType == f.ModelType) {
			return f.Class
		}
	}
	return class
}

// findFamily goes by the first class named, or else by the model type.
func findFamily(known []nn.Architecture, classes []string, modelType string) (nn.Architecture, error) {
	var all []string
	for _, f := range known {
		switch {
		case len(classes) == 0 && modelType == f.ModelType:
			return f, nil
		case len(classes) == 0 || classes[0] != f.Class:
			all = append(all, f.Class)
		case modelType != "" && modelType != f.ModelType:
			return f, fmt.Errorf("model_type %q contradicts architecture %s, whose type is %q", modelType, f.Class, f.ModelType)
		default:
			return f, nil
		}
	}
	list := strings.Join(all, ", ")
	if len(classes) == 0 {
		return nn.Architecture{}, fmt.Errorf("no architecture is named, and model_type %q is not supported; the known architectures are %s", modelType, list)
	}
	return nn.Architecture{}, fmt.Errorf("architecture %q is not supported; the known ones are %s", classes[0], list)
}

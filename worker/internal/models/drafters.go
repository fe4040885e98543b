package models

import (
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/nn"
)

// drafters lists the families that read their target's states by a method, under the class
// in the drafter's own config.json. For MTP that is the target's.
func drafters(method plugin.DraftMethod) []nn.Architecture {
	switch method {
	case plugin.EAGLE:
		return []nn.Architecture{family("LlamaForCausalLM", "llama", eagle), family("EagleLlamaForCausalLM", "llama", eagle)}
	case plugin.EAGLE3:
		return []nn.Architecture{
			family("LlamaForCausalLM", "llama", eagle3), family("LlamaForCausalLMEagle3", "llama", eagle3),
			family("Eagle3LlamaForCausalLM", "llama", eagle3), family("Eagle3Speculator", "speculators", eagle3Speculator),
			family("Eagle3DraftModel", "speculators", eagle3Speculator),
		}
	}
	// These families describe their MTP layer when they are asked for a drafter.
	mtp := []string{"deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa", "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
	return slices.DeleteFunc(families(), func(f nn.Architecture) bool { return !slices.Contains(mtp, f.ModelType) })
}

func findDrafter(method plugin.DraftMethod, classes []string, modelType string) (nn.Architecture, error) {
	f, err := findFamily(drafters(method), classes, modelType)
	if err != nil {
		err = fmt.Errorf("for the method %s, %w", method, err)
	}
	return f, err
}

func isDrafter(m *nn.Model) bool { return m.Target() != nn.Target{} }

// checkTarget refuses a drafter that was trained for a model of other sizes.
func (c *decoderConfig) checkTarget(m *nn.Model) error {
	switch target := m.Target(); {
	case c.HiddenSize != target.HiddenSize:
		return fmt.Errorf("hidden_size is %d, but the target's is %d", c.HiddenSize, target.HiddenSize)
	case c.VocabSize != target.VocabSize:
		return fmt.Errorf("vocab_size is %d, but the target's is %d", c.VocabSize, target.VocabSize)
	}
	return nil
}

func checkMTPLayers(key string, layers int) error {
	if layers < 1 {
		return fmt.Errorf("%s is %d, so the checkpoint has no layer for the method mtp", key, layers)
	}
	return nil
}

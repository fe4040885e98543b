package model

import (
	"fmt"
	"strings"
)

// architecture is one model class of transformers.
type architecture struct {
	// class is its name under "architectures", and modelType under "model_type".
	class, modelType string
	// defaults returns the class's value for each key that config.json may omit.
	defaults func() settings
	// variant says how the class builds its layers from the settings.
	variant func(c *settings) variant
}

// variant is how an architecture departs from the plain [decoder].
type variant struct {
	qkvBias, outBias, mlpBias bool
	// qkNorm normalises each head of Q and K before RoPE.
	qkNorm bool
	// window, if not nil, is the sliding window of the layers from
	// firstWindowLayer on, or of those that layer_types names.
	window           *int
	firstWindowLayer int
}

func architectures() []architecture { return []architecture{llama(), mistral(), qwen2(), qwen3()} }

// Architectures lists the models that can be loaded, as config.json names them.
func Architectures() []string {
	var classes []string
	for _, a := range architectures() {
		classes = append(classes, a.class)
	}
	return classes
}

// findArchitecture goes by the first class named, or else by the model type.
func findArchitecture(classes []string, modelType string) (architecture, error) {
	for _, a := range architectures() {
		switch {
		case len(classes) == 0 && modelType == a.modelType:
			return a, nil
		case len(classes) == 0 || classes[0] != a.class:
		case modelType != "" && modelType != a.modelType:
			return a, fmt.Errorf("model_type %q contradicts architecture %s, whose type is %q", modelType, a.class, a.modelType)
		default:
			return a, nil
		}
	}
	known := strings.Join(Architectures(), ", ")
	if len(classes) == 0 {
		return architecture{}, fmt.Errorf("no architecture is named, and model_type %q is not supported; the known architectures are %s", modelType, known)
	}
	return architecture{}, fmt.Errorf("architecture %q is not supported; the known ones are %s", classes[0], known)
}

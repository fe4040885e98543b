package peft

import (
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

// config holds the keys of adapter_config.json that Belay reads.
type config struct {
	Type         string             `json:"peft_type"`
	Rank         int                `json:"r"`
	Alpha        float64            `json:"lora_alpha"`
	Stabilized   bool               `json:"use_rslora"`
	RankPattern  map[string]int     `json:"rank_pattern"`
	AlphaPattern map[string]float64 `json:"alpha_pattern"`
	Base         string             `json:"base_model_name_or_path"`
	// Targets is a list of names or a regular expression. The other two narrow it.
	Targets  any `json:"target_modules"`
	Excluded any `json:"exclude_modules"`
	Layers   any `json:"layers_to_transform"`
}

func readConfig(data []byte) (config, error) {
	c := config{Rank: 8, Alpha: 8}
	var keys map[string]any
	if err := configjson.Unmarshal(data, &keys); err != nil {
		return c, err
	}
	if kind := keys["peft_type"]; kind != "LORA" {
		return c, fmt.Errorf("peft_type is %#v, and only \"LORA\" is supported", kind)
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if !isPlainLoRA(key, keys[key]) {
			return c, fmt.Errorf("%s is %v, which is not supported; merge the adapter into the checkpoint", key, keys[key])
		}
	}
	return c, configjson.Unmarshal(data, &c)
}

// isPlainLoRA reports whether a setting leaves the formula as it is. PEFT keeps gaining
// variants, so a key that is not known here must be switched off.
func isPlainLoRA(key string, value any) bool {
	switch key {
	case "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path",
		"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
		"auto_mapping", "peft_version", "revision", "task_type", "inference_mode", "lora_dropout", "eva_config", "velora_config",
		"megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config":
		return true
	case "init_lora_weights":
		// The other ways, such as PiSSA, change the base model's weights as well.
		return slices.Contains([]string{"<nil>", "true", "false", "gaussian", "eva", "orthogonal"}, fmt.Sprint(value))
	}
	return slices.Contains([]string{"<nil>", "false", "none", "", "[]", "map[]"}, fmt.Sprint(value))
}

// rankAndScale returns those of a module.
func (c *config) rankAndScale(module string) (rank int, scale float32, err error) {
	rank, err = lookUp(c.RankPattern, module, c.Rank)
	if err != nil {
		return 0, 0, fmt.Errorf("rank_pattern: %w", err)
	}
	alpha, err := lookUp(c.AlphaPattern, module, c.Alpha)
	if err != nil {
		return 0, 0, fmt.Errorf("alpha_pattern: %w", err)
	}
	divisor := float64(rank)
	if c.Stabilized {
		divisor = math.Sqrt(divisor)
	}
	if rank < 1 || math.Abs(alpha) > 1<<24 {
		return 0, 0, fmt.Errorf("r %d and lora_alpha %g give no usable scale", rank, alpha)
	}
	return rank, float32(alpha / divisor), nil
}

// lookUp returns the value of the first pattern that matches the last parts of a module's
// name. PEFT saves the patterns sorted.
func lookUp[T any](patterns map[string]T, module string, fallback T) (T, error) {
	for _, pattern := range slices.Sorted(maps.Keys(patterns)) {
		// Most patterns are plain names, and an adapter may have one for every module.
		if isPlainName(pattern) && len(pattern) <= len(module) && !matchesWithAnyDot(module[len(module)-len(pattern):], pattern) {
			continue
		}
		if matched, err := regexp.MatchString(`^(.*\.)?(`+pattern+`)$`, module); matched || err != nil {
			return patterns[pattern], err
		}
	}
	return fallback, nil
}

func isPlainName(pattern string) bool {
	return !strings.ContainsAny(pattern, `\+*?()|[]{}^$`)
}

func matchesWithAnyDot(text, pattern string) bool {
	return slices.EqualFunc([]byte(text), []byte(pattern), func(a, b byte) bool { return a == b || b == '.' })
}

// targets reports whether a plain list in target_modules has the module, with nothing to narrow it.
func (c *config) targets(module string) bool {
	list, _ := c.Targets.([]any)
	return c.Excluded == nil && c.Layers == nil && slices.ContainsFunc(list, func(target any) bool {
		return strings.HasSuffix("."+module, fmt.Sprint(".", target))
	})
}

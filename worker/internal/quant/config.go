package quant

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// Config is the quantization_config of config.json.
type Config map[string]any

// newFormat returns the format that a [Config] describes, for a checkpoint's tensors.
type newFormat func(*checkpoint.Weights) Format

const otherReleases = "use the model's bf16, f16 or f32 release, or one in FP8, AWQ, GPTQ, compressed-tensors or ModelSlim's format"

// Check refuses a method that no format reads, and the variants that its format does not.
func (c Config) Check() error {
	_, err := c.format()
	return err
}

// format returns nil for ModelSlim, whose own files describe it. It may name no method.
func (c Config) format() (newFormat, error) {
	method, _ := c["quant_method"].(string)
	switch strings.ToLower(method) {
	case methodFP8:
		return c.fp8()
	case methodMXFP4:
		return func(w *checkpoint.Weights) Format { return mxfp4{floats{w}} }, nil
	case methodAWQ:
		return c.awq()
	case methodGPTQ:
		return c.gptq()
	case methodCompressed:
		return c.compressed()
	case modelSlimScheme().Name:
		return nil, nil
	case "":
		switch {
		case len(c) == 0:
			return func(w *checkpoint.Weights) Format { return floats{w} }, nil
		case c["bits"] != nil:
			// MLX names no method either, but only it states the bits here.
			return nil, fmt.Errorf("quantization_config has no quant_method and %v bits, as MLX writes it, which is not supported; %s", c["bits"], otherReleases)
		}
		return nil, nil
	}
	return nil, fmt.Errorf("quantization_config (method %q) is not supported; %s", method, otherReleases)
}

// decode reads the config into a struct.
func (c Config) decode(v any) error {
	text, err := json.Marshal(c)
	if err == nil {
		err = configjson.Unmarshal(text, v)
	}
	if err != nil {
		return fmt.Errorf("quantization_config: %w", err)
	}
	return nil
}

// only refuses a key that is set to any but the given values, which are in lower case.
func (c Config) only(key string, values ...string) error {
	if v := c[key]; v != nil && !slices.Contains(values, strings.ToLower(fmt.Sprint(v))) {
		return fmt.Errorf(`%s %q in quantization_config is not supported, only "%s"`, key, fmt.Sprint(v), strings.Join(values, `" or "`))
	}
	return nil
}

// absent refuses any of the keys that is set to more than an empty object.
func (c Config) absent(keys ...string) error {
	for _, key := range keys {
		if object, ok := c[key].(map[string]any); c[key] != nil && (!ok || len(object) > 0) {
			return fmt.Errorf("%s in quantization_config is not supported", key)
		}
	}
	return nil
}

package configjson

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"strings"
)

type object = map[string]any

// Override returns the text of config.json with the members of overrides, a JSON
// object, in place of the file's. Empty overrides return config as it is.
//
// As in vLLM, an override replaces the whole of the file's value, except that one
// for a sub-config, such as text_config, is merged into it at every depth.
//
// Unlike in vLLM, an override means the same whichever version of transformers
// saved the file. It wins over every other spelling of its setting, and new RoPE
// parameters keep the file's rope_theta and partial_rotary_factor unless they name
// them. A key that the top level lacks also goes into text_config, if there is one.
// Two overrides that give one setting different values are an error.
func Override(config []byte, overrides string) ([]byte, error) {
	if overrides == "" {
		return config, nil
	}
	var file, changes object
	if err := Unmarshal(config, &file); err != nil {
		return nil, err
	}
	if err := Unmarshal([]byte(overrides), &changes); err != nil {
		return nil, fmt.Errorf("--hf-overrides: %w", err)
	}
	if file == nil {
		file = object{}
	}
	if err := cmp.Or(overrideText(file, overrides), override(file, changes, false)); err != nil {
		return nil, fmt.Errorf("--hf-overrides: %w", err)
	}
	return json.Marshal(file)
}

// overrideText applies to a file's text_config the settings that its top level lacks,
// since the language model would not see them there.
func overrideText(file object, overrides string) error {
	text, ok := file["text_config"].(object)
	if !ok {
		return nil
	}
	var changes object // Applying changes alters them, so these are a copy.
	if err := Unmarshal([]byte(overrides), &changes); err != nil {
		return err
	}
	maps.DeleteFunc(changes, func(key string, _ any) bool { return has(file, key) || strings.HasSuffix(key, "_config") })
	return override(text, changes, true)
}

// override applies changes to config. If merge is set, an object among them is
// merged into the one that it would replace.
func override(config, changes object, merge bool) error {
	for _, keys := range synonyms() {
		if err := spellEveryWay(changes, keys...); err != nil {
			return err
		}
	}
	if err := overrideRoPE(config, changes, merge); err != nil {
		return err
	}
	// Transformers 5 derives layer_types from these two, saves it, and then reads only it.
	if has(changes, "use_sliding_window") || has(changes, "max_window_layers") {
		delete(config, "layer_types")
	}
	for key, value := range changes {
		old, wasObject := config[key].(object)
		members, isObject := value.(object)
		if !wasObject || !isObject || !merge && !isSubConfig(key) {
			config[key] = value
		} else if err := override(old, members, true); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}

// synonyms returns the sets of keys that transformers reads as one setting.
func synonyms() [][]string {
	return [][]string{
		{"num_experts", "num_local_experts", "n_routed_experts"},
		{"num_nextn_predict_layers", "num_mtp_layers"},
		{"dtype", "torch_dtype"},
	}
}

// isSubConfig reports whether a key holds the config of a part of the model.
func isSubConfig(key string) bool {
	return strings.HasSuffix(key, "_config") && key != "quantization_config" && key != "compression_config"
}

// spellEveryWay gives all the keys the value that changes has for any of them.
func spellEveryWay(changes object, keys ...string) error {
	first := ""
	for _, key := range keys {
		switch {
		case !has(changes, key):
		case first == "":
			first = key
		case !reflect.DeepEqual(changes[first], changes[key]):
			return fmt.Errorf("%s and %s are the same setting, but have different values. Give one of them", first, key)
		}
	}
	if first != "" {
		for _, key := range keys {
			changes[key] = changes[first]
		}
	}
	return nil
}

func has(o object, key string) bool {
	_, ok := o[key]
	return ok
}

package configjson

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
)

// overrideRoPE applies the changes to the RoPE parameters, and removes those from
// changes. Transformers 4 calls the object rope_scaling, and transformers 5
// rope_parameters. Some of its members may also stand beside it.
func overrideRoPE(config, changes object, merge bool) error {
	if err := spellEveryWay(changes, "rope_scaling", "rope_parameters"); err != nil {
		return err
	}
	rope, _ := config["rope_scaling"].(object)
	if len(rope) == 0 {
		rope, _ = config["rope_parameters"].(object)
	}
	value, replaced := changes["rope_parameters"]
	given, isObject := value.(object)
	delete(changes, "rope_scaling")
	delete(changes, "rope_parameters")
	if value != nil && !isObject {
		return fmt.Errorf("the RoPE parameters must be a JSON object or null, not %v", value)
	}
	if perLayerType(rope) {
		if replaced && !perLayerType(given) || slices.ContainsFunc(ropeKeysBeside(), func(key string) bool { return has(changes, key) }) {
			return errors.New(`the model has RoPE parameters for each type of layer. Name the type, as in {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}`)
		}
		for _, value := range given {
			members, _ := value.(object)
			if err := spellEveryWay(members, "rope_type", "type"); err != nil {
				return err
			}
		}
		return override(rope, given, true)
	}
	if err := spellEveryWay(given, "rope_type", "type"); err != nil {
		return err
	}
	spellRotaryDimAsFactor(config, changes)
	if replaced {
		for _, key := range []string{"rope_theta", "partial_rotary_factor"} {
			if rope[key] != nil {
				config[key] = rope[key]
			}
		}
		if merge && rope != nil && given != nil {
			maps.Copy(rope, given)
		} else {
			rope = maps.Clone(given)
		}
		delete(config, "rope_scaling")
		config["rope_parameters"] = rope
	}
	for _, key := range ropeKeysBeside() {
		switch {
		case has(changes, key) && has(given, key) && !reflect.DeepEqual(changes[key], given[key]):
			return fmt.Errorf("%s is %v, but %v among the RoPE parameters. Give one of them", key, changes[key], given[key])
		case has(changes, key):
			delete(rope, key)
		case has(given, key):
			config[key] = given[key]
		}
	}
	return nil
}

// ropeKeysBeside returns the RoPE parameters that may stand outside their object.
func ropeKeysBeside() []string {
	return []string{"rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
}

// perLayerType reports whether RoPE parameters hold an object for each type of layer.
func perLayerType(rope object) bool {
	for _, value := range rope {
		if _, ok := value.(object); ok {
			return true
		}
	}
	return false
}

// spellRotaryDimAsFactor adds the partial_rotary_factor that a change of rotary_dim
// implies, since a factor in the file would win over that older spelling.
func spellRotaryDimAsFactor(config, changes object) {
	dims, changed := changes["rotary_dim"].(float64)
	size, resized := changes["head_dim"].(float64)
	if !resized {
		size, _ = config["head_dim"].(float64)
	}
	if changed && size > 0 && !has(changes, "partial_rotary_factor") {
		changes["partial_rotary_factor"] = dims / size
	}
}

package configjson

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// ReadModel decodes the config.json in dir into v, as [Override] leaves it. Its
// errors name the file.
func ReadModel(dir, overrides string, v any) error {
	path := filepath.Join(dir, "config.json")
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if data, err = Override(data, overrides); err == nil {
		err = Unmarshal(data, v)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// ReadTextModel is [ReadModel] for the settings of the language model. A checkpoint
// that also has a vision tower keeps them under text_config, whose keys then win.
func ReadTextModel[T any](dir, overrides string, v *T) error {
	if err := ReadModel(dir, overrides, v); err != nil {
		return err
	}
	return ReadModel(dir, overrides, &struct {
		Text *T `json:"text_config"`
	}{v})
}

// NewKeys returns, in order, the keys of overrides that the config.json in dir
// lacks and that [Override] knows nothing of. Such a key may be misspelled.
func NewKeys(dir, overrides string) []string {
	var file, changes object
	if ReadModel(dir, "", &file) != nil || Unmarshal([]byte(overrides), &changes) != nil {
		return nil
	}
	known := slices.Concat(slices.Concat(synonyms()...), ropeKeysBeside(), []string{"rope_scaling", "rope_parameters"})
	text, _ := file["text_config"].(object)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(changes)), func(key string) bool {
		return has(file, key) || has(text, key) || slices.Contains(known, key)
	})
}

package configjson

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/belay-engine/belay/internal/gguf"
)

// Source returns the file that has a model's config: config.json if the model is a
// folder, and otherwise its GGUF file.
func Source(model string) string {
	if gguf.IsFile(model) {
		return model
	}
	return filepath.Join(model, "config.json")
}

func read(model string) ([]byte, error) {
	if !gguf.IsFile(model) {
		return os.ReadFile(Source(model))
	}
	file, err := gguf.Open(model)
	if err != nil {
		return nil, err
	}
	return file.Config()
}

// ReadModel decodes the config.json of a folder or a GGUF file into v, as [Override]
// leaves it. Its errors name the file.
func ReadModel(model, overrides string, v any) error {
	data, err := read(model)
	if err != nil {
		return err
	}
	if data, err = Override(data, overrides); err == nil {
		err = Unmarshal(data, v)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", Source(model), err)
	}
	return nil
}

// ReadTextModel is [ReadModel] for the settings of the language model. A checkpoint
// that also has a vision tower keeps them under text_config, whose keys then win.
func ReadTextModel[T any](model, overrides string, v *T) error {
	if err := ReadModel(model, overrides, v); err != nil {
		return err
	}
	return ReadModel(model, overrides, &struct {
		Text *T `json:"text_config"`
	}{v})
}

// NewKeys returns, in order, the keys of overrides that the model's config.json
// lacks and that [Override] knows nothing of. Such a key may be misspelled.
func NewKeys(model, overrides string) []string {
	var file, changes object
	if Unmarshal([]byte(overrides), &changes) != nil || ReadModel(model, "", &file) != nil {
		return nil
	}
	known := slices.Concat(slices.Concat(synonyms()...), ropeKeysBeside(), []string{"rope_scaling", "rope_parameters"})
	text, _ := file["text_config"].(object)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(changes)), func(key string) bool {
		return has(file, key) || has(text, key) || slices.Contains(known, key)
	})
}

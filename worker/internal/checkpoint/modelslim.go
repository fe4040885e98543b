package checkpoint

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

// DescriptionFile lists how ModelSlim, Huawei's quantizer, stored each tensor.
// Older releases add the scheme to its name, and to those of the weights.
const DescriptionFile = "quant_model_description.json"

const modelSlimWeights = "quant_model_weight"

// Label is a tensor's entry in a [DescriptionFile].
type Label string

// The labels that Belay supports. A tensor without one is taken as Float.
const (
	Float       Label = "FLOAT"
	StaticW8A8  Label = "W8A8"
	DynamicW8A8 Label = "W8A8_DYNAMIC"
)

// ReadLabels returns the label of each tensor, or nil if dir has no
// [DescriptionFile]. It refuses any other scheme by name.
func ReadLabels(dir string) (map[string]Label, error) {
	path, err := findDescription(dir)
	if path == "" {
		return nil, err
	}
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	var entries map[string]any
	if err := configjson.Unmarshal(data, &entries); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	labels := map[string]Label{}
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		text, _ := entries[key].(string)
		switch label := Label(text); {
		case strings.Contains(key, "."):
			if label != Float && label != StaticW8A8 && label != DynamicW8A8 {
				return nil, fmt.Errorf("%s: tensor %q has the scheme %v, which is not supported, only %s and %s",
					path, key, entries[key], StaticW8A8, DynamicW8A8)
			}
			labels[key] = label
		case text != "" && key != "model_quant_type" && strings.HasSuffix(key, "_type"):
			// These quantize attention, the KV cache or the collectives.
			return nil, fmt.Errorf("%s: %s %q is not supported; only linear layers may be quantized", path, key, text)
		}
	}
	return labels, nil
}

func findDescription(dir string) (string, error) {
	paths := filesIn(dir, strings.TrimSuffix(DescriptionFile, ".json"), ".json")
	if plain := filepath.Join(dir, DescriptionFile); slices.Contains(paths, plain) {
		return plain, nil
	}
	return onlyOne(paths)
}

// findModelSlimWeights returns an index, or else the shards, or nothing. They beat
// the usual files, of which ModelSlim may have copied the original's index.
func findModelSlimWeights(dir string) ([]string, error) {
	index, err := onlyOne(filesIn(dir, modelSlimWeights, indexSuffix))
	if index != "" || err != nil {
		return []string{index}, err
	}
	return filesIn(dir, modelSlimWeights, ".safetensors"), nil
}

// filesIn lists files by the ends of their names. An unreadable folder has none.
func filesIn(dir, prefix, suffix string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, prefix) && strings.HasSuffix(name, suffix) {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	return paths
}

func onlyOne(paths []string) (string, error) {
	switch len(paths) {
	case 0:
		return "", nil
	case 1:
		return paths[0], nil
	}
	return "", fmt.Errorf("%s: %s is there too; keep one checkpoint in a folder", paths[0], filepath.Base(paths[1]))
}

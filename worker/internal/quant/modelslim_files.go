package quant

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const (
	// descriptionFile lists how ModelSlim stored each tensor. Older releases add
	// the scheme to its name, and to those of the weights.
	descriptionFile  = "quant_model_description.json"
	modelSlimWeights = "quant_model_weight"
)

// openModelSlim returns nil if dir has no description.
func openModelSlim(dir string) (*Checkpoint, error) {
	path, err := findDescription(dir)
	if path == "" {
		return nil, err
	}
	labels, err := readLabels(path)
	if err != nil {
		return nil, err
	}
	weights, err := openModelSlimWeights(dir)
	if err != nil {
		return nil, err
	}
	weights.Description += " with " + descriptionFile
	return &Checkpoint{Weights: weights, Format: &modelSlim{weights, path, labels}}, nil
}

// readLabels returns the label of each tensor.
func readLabels(path string) (map[string]string, error) {
	data, err := checkpoint.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var entries map[string]any
	if err := configjson.Unmarshal(data, &entries); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	labels := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		switch text, _ := entries[key].(string); {
		case strings.Contains(key, "."):
			labels[key] = fmt.Sprint(entries[key])
		case text != "" && key != "model_quant_type" && strings.HasSuffix(key, "_type"):
			// These quantize attention, the KV cache or the collectives.
			return nil, fmt.Errorf("%s: %s %q is not supported; only linear layers may be quantized", path, key, text)
		}
	}
	return labels, nil
}

func findDescription(dir string) (string, error) {
	paths := filesIn(dir, strings.TrimSuffix(descriptionFile, ".json"), ".json")
	if plain := filepath.Join(dir, descriptionFile); slices.Contains(paths, plain) {
		return plain, nil
	}
	return onlyOne(paths)
}

// openModelSlimWeights opens an index, or else the shards. They beat the usual
// files, of which ModelSlim may have copied the original's index.
func openModelSlimWeights(dir string) (*checkpoint.Weights, error) {
	index, err := onlyOne(filesIn(dir, modelSlimWeights, checkpoint.IndexSuffix))
	switch shards := filesIn(dir, modelSlimWeights, ".safetensors"); {
	case err != nil:
		return nil, err
	case index != "":
		return checkpoint.OpenFiles(index)
	case len(shards) > 0:
		return checkpoint.OpenFiles(shards...)
	}
	return checkpoint.Open(dir)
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

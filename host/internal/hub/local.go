package hub

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/gguf"
)

const pytorchRemedy = "Belay reads safetensors, so load the model with transformers and write it out with save_pretrained"

// resolveFolder refuses what is plainly not a checkpoint. A missing file is left for its
// reader to report.
func resolveFolder(path string) (string, error) {
	entries, err := os.ReadDir(path)
	if err != nil {
		return "", fmt.Errorf("cannot open the model folder: %w", err)
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	if !slices.ContainsFunc(names, isSafetensors) && slices.ContainsFunc(names, isGGUF) {
		return resolveChoice(path, names, "")
	}
	if slices.Contains(names, AdapterConfigFile) && !slices.Contains(names, configFile) {
		return "", fmt.Errorf("%s is a LoRA adapter, not a model; name its base as the model, and give it with --lora-modules or --adapter", path)
	}
	if err := checkFormat(path, names); err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

func resolveChoice(dir string, files []string, choice string) (string, error) {
	parts, err := chooseGGUF(dir, files, choice)
	if err != nil {
		return "", err
	}
	return resolveFile(filepath.Join(dir, parts[0]), Whole)
}

// resolveFile takes a GGUF file under any name, and returns the first part of its model.
func resolveFile(path string, part Part) (string, error) {
	switch {
	case isGGUF(path) || beginsAsGGUF(path):
	case part == TokenizerOnly:
		return "", fmt.Errorf("%s is a file; give the folder that holds %s", path, tokenizerFile)
	default:
		return "", fmt.Errorf("%s is a file; give the folder that holds config.json and the safetensors weights, or a GGUF file", path)
	}
	file, err := gguf.Open(path)
	if err != nil {
		return "", err
	}
	return filepath.Abs(file.Paths[0])
}

func beginsAsGGUF(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	var magic [len(gguf.Magic)]byte
	_, err = io.ReadFull(f, magic[:])
	return err == nil && string(magic[:]) == gguf.Magic
}

// checkFormat fails if files hold weights, but none in safetensors.
func checkFormat(model string, files []string) error {
	switch models := ggufModels(files); {
	case slices.ContainsFunc(files, isSafetensors):
		return nil
	case len(models) > 0:
		return askForChoice(model, models)
	case slices.ContainsFunc(files, func(name string) bool { return strings.HasPrefix(name, "pytorch_model") }):
		return fmt.Errorf("%s holds only pytorch_model.bin weights; %s", model, pytorchRemedy)
	}
	return nil
}

func isSafetensors(name string) bool { return hasExtension(".safetensors")(name) }

func isWeights(name string) bool { return isSafetensors(name) || isGGUF(name) }

func hasExtension(extension string) func(string) bool {
	return func(name string) bool { return strings.EqualFold(filepath.Ext(name), extension) }
}

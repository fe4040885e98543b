package hub

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	ggufRemedy    = "Belay reads safetensors, so use the original checkpoint that it was converted from"
	pytorchRemedy = "Belay reads safetensors, so load the model with transformers and write it out with save_pretrained"
)

// resolveLocal refuses what is plainly not a safetensors checkpoint. A file
// missing from a folder is left for its reader to report.
func resolveLocal(path string, info fs.FileInfo) (string, error) {
	if !info.IsDir() {
		if info.Mode().IsRegular() && isGGUF(path) {
			return "", fmt.Errorf("%s is a GGUF file; %s", path, ggufRemedy)
		}
		return "", fmt.Errorf("%s is a file; give the folder that holds config.json and the safetensors weights", path)
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return "", fmt.Errorf("cannot open the model folder: %w", err)
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	if err := checkFormat(path, names); err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

// resolveLocalTokenizer takes any folder, whatever weights it holds.
func resolveLocalTokenizer(path string, info fs.FileInfo) (string, error) {
	if !info.IsDir() {
		return "", fmt.Errorf("%s is a file; give the folder that holds %s", path, tokenizerFile)
	}
	return filepath.Abs(path)
}

func isGGUF(path string) bool {
	if hasExtension(".gguf")(path) {
		return true
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	var magic [4]byte
	_, err = io.ReadFull(f, magic[:])
	return err == nil && string(magic[:]) == "GGUF"
}

// checkFormat fails if files hold weights, but none in safetensors.
func checkFormat(model string, files []string) error {
	switch {
	case slices.ContainsFunc(files, isWeights):
		return nil
	case slices.ContainsFunc(files, hasExtension(".gguf")):
		return fmt.Errorf("%s holds only GGUF weights; %s", model, ggufRemedy)
	case slices.ContainsFunc(files, func(name string) bool { return strings.HasPrefix(name, "pytorch_model") }):
		return fmt.Errorf("%s holds only pytorch_model.bin weights; %s", model, pytorchRemedy)
	}
	return nil
}

func isWeights(name string) bool { return hasExtension(".safetensors")(name) }

func hasExtension(extension string) func(string) bool {
	return func(name string) bool { return strings.EqualFold(filepath.Ext(name), extension) }
}

package fingerprint

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const maxIndexBytes = 64 << 20

// modelFiles lists the files of dir that a plugin may read: weights in any usual
// format, what describes them, and whatever an index names. A folder often holds
// other things too, such as logs and results, which are free to change.
func modelFiles(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, fmt.Errorf("cannot open the model folder: %w", err)
	}
	// Beside safetensors, what transformers' trainer leaves is state or a second copy.
	safetensors := slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return matchesAny(e.Name(), "*.safetensors") })
	var names []string
	for _, entry := range entries {
		name := entry.Name()
		if safetensors && matchesAny(name, "pytorch_model*", "training_args.bin", "optimizer*", "scheduler.*", "scaler.pt", "rng_state*") {
			continue
		}
		if isModelFile(name) {
			names = append(names, name)
		}
		if strings.HasSuffix(name, ".index.json") {
			names = append(names, shardsOf(filepath.Join(dir, name))...)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func isModelFile(name string) bool {
	// The host reads these itself, and only once.
	if name == "tokenizer_config.json" || name == "generation_config.json" {
		return false
	}
	return decidesWeights(name) || matchesAny(name, "*config*.json", "*.index.json", "params.json",
		"*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.npy", "*.npz", "*.onnx", "*.onnx?data", "*.om")
}

// decidesWeights reports whether a file's mere presence can change what is loaded.
// Weights in another format cannot: other programs add them to the hub's cache.
func decidesWeights(name string) bool {
	return matchesAny(name, "config.json", "*.safetensors", "*.safetensors.index.json", "*quant*.json")
}

func matchesAny(name string, patterns ...string) bool {
	return !strings.HasPrefix(name, ".") && slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := filepath.Match(pattern, name) // The patterns are well formed.
		return matched
	})
}

// shardsOf returns the files that an index names. A bad index names none, and is
// the plugin's to report.
func shardsOf(path string) []string {
	if s, err := stampOf(path); err != nil || s.size > maxIndexBytes {
		return nil
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if data, err := os.ReadFile(path); err != nil || json.Unmarshal(data, &index) != nil {
		return nil
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(index.WeightMap)), func(name string) bool { return !filepath.IsLocal(name) })
}

// stamp is the metadata that any change to a file alters. A program can set the
// time of modification back, but not the time of the last change to the inode.
type stamp struct {
	inode             uint64
	size              int64
	modified, changed int64 // in nanoseconds
	// linkChanged differs from changed for a symbolic link, and shows one that was
	// pointed elsewhere and back.
	linkChanged int64
}

// stampOf fails for anything but a regular file, as reading a pipe could block.
func stampOf(path string) (stamp, error) { return stat(path, unix.S_IFREG) }

func folderStampOf(dir string) (stamp, error) { return stat(dir, unix.S_IFDIR) }

func stat(path string, kind uint32) (stamp, error) {
	var link, target unix.Stat_t
	err := unix.Lstat(path, &link)
	if err == nil {
		err = unix.Stat(path, &target)
	}
	if err == nil && uint32(target.Mode)&unix.S_IFMT != kind { //nolint:unconvert // Mode has 16 bits on macOS.
		err = fs.ErrInvalid
	}
	if err != nil {
		return stamp{}, fmt.Errorf("%s: %w", path, err)
	}
	return stamp{inode: target.Ino, size: target.Size, modified: target.Mtim.Nano(), changed: target.Ctim.Nano(), linkChanged: link.Ctim.Nano()}, nil
}

// wasMoved reports whether a folder has been renamed since before, even back
// again. Making a file in it, which is harmless, alters both of its times, and a
// rename only one.
func wasMoved(dir string, before stamp) bool {
	now, err := folderStampOf(dir)
	return err != nil || now.inode != before.inode || now.changed != before.changed && now.modified == before.modified
}

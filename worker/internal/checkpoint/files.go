package checkpoint

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/belay-engine/belay/internal/gguf"
)

// ConfigFile is the name of the file that describes the model.
const ConfigFile = "config.json"

// IndexSuffix ends the name of a file that lists a checkpoint's shards.
const IndexSuffix = ".safetensors.index.json"

const (
	singleFile = "model.safetensors"
	indexFile  = "model" + IndexSuffix

	maxJSONBytes = 64 << 20
	lfsMagic     = "version https://git-lfs"
)

var (
	errLFS  = errors.New("a git-lfs pointer stands in for the file; run `git lfs pull` in its folder")
	errGGUF = errors.New("a GGUF file is a checkpoint by itself; name it as the model, and not its folder")
)

// ReadConfig returns the contents of dir's [ConfigFile], or what stands for it if dir is a GGUF file.
func ReadConfig(dir string) ([]byte, error) {
	info, err := os.Stat(dir)
	switch {
	case err != nil:
		return nil, fileError(dir, err)
	case !info.IsDir():
		file, err := gguf.Open(dir)
		if err != nil {
			return nil, err
		}
		return file.Config()
	}
	data, err := ReadFile(filepath.Join(dir, ConfigFile))
	if errors.Is(err, fs.ErrNotExist) {
		// A GGUF release has no config.json, and its format is the real cause.
		if _, cause := findWeights(dir); errors.Is(cause, errGGUF) {
			return nil, cause
		}
	}
	return data, err
}

// findWeights returns the file that lists dir's tensors. As in transformers, a
// single file beats an index.
func findWeights(dir string) (string, error) {
	for _, name := range []string{singleFile, indexFile} {
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil {
			return path, nil
		}
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", fileError(dir, err)
	}
	cause := fileError(filepath.Join(dir, singleFile), fs.ErrNotExist)
	for _, entry := range entries {
		name := entry.Name()
		switch ext := filepath.Ext(name); {
		case ext == ".safetensors" && strings.HasPrefix(name, "model-"):
			return "", fmt.Errorf("%s: file does not exist, and shard %s needs it", filepath.Join(dir, indexFile), name)
		case ext == ".gguf":
			cause = fileError(filepath.Join(dir, name), errGGUF)
		case ext == ".bin" && strings.HasPrefix(name, "pytorch_model"):
			cause = fmt.Errorf("%s: pickled PyTorch weights are not supported; convert them to safetensors", filepath.Join(dir, name))
		}
	}
	return "", cause
}

// openFile opens a regular file, and returns its size. Opening a pipe could
// block for ever.
func openFile(path string) (*os.File, int64, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, 0, fileError(path, err)
	case !info.Mode().IsRegular():
		return nil, 0, fmt.Errorf("%s: not a regular file", path)
	case info.Size() == 0:
		return nil, 0, fmt.Errorf("%s: the file is empty; download it again", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, 0, fileError(path, err)
	}
	return f, info.Size(), nil
}

// ReadFile returns the contents of a JSON file.
func ReadFile(path string) ([]byte, error) {
	f, size, err := openFile(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	if size > maxJSONBytes {
		return nil, fmt.Errorf("%s: %d bytes is too large for a JSON file (at most %d)", path, size, maxJSONBytes)
	}
	data, err := io.ReadAll(f)
	if err != nil {
		return nil, fileError(path, err)
	}
	if bytes.HasPrefix(data, []byte(lfsMagic)) {
		return nil, fileError(path, errLFS)
	}
	return data, nil
}

// fileError puts path before err, once.
func fileError(path string, err error) error {
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}

// Package checkpoint reads the files of a model saved by transformers:
// config.json, and named tensors in one or several safetensors files. It shows a GGUF
// file in the same terms. Each error is one line that names the file and the cause.
package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/plugin/device"
)

// Weights is the memory-mapped tensors of a checkpoint. It keeps track of those
// that a model has taken.
type Weights struct {
	// Path is the file that lists the tensors: the index, or else the first.
	Path string
	// Description names, for errors, the files that say which tensors to expect.
	Description string

	shards  []*shard
	tensors map[string]Tensor
	used    map[string]bool
	// held lists the tensors taken since the last Release.
	held []Tensor
}

// Open maps the weights in dir, and reads only their headers.
func Open(dir string) (*Weights, error) {
	path, err := findWeights(dir)
	if err != nil {
		return nil, err
	}
	return OpenFiles(path)
}

// OpenFiles is [Open] for the named indexes and safetensors files.
func OpenFiles(paths ...string) (*Weights, error) {
	w := &Weights{Path: paths[0], Description: ConfigFile, tensors: map[string]Tensor{}, used: map[string]bool{}}
	for _, path := range paths {
		add := w.addShard
		if strings.HasSuffix(path, IndexSuffix) {
			add = w.addIndex
		}
		if err := add(path); err != nil {
			_ = w.Close() // The first error is the cause.
			return nil, err
		}
	}
	return w, nil
}

// Names lists the tensors, sorted.
func (w *Weights) Names() []string { return slices.Sorted(maps.Keys(w.tensors)) }

// Tensor returns the named tensor, which is valid until Close.
func (w *Weights) Tensor(name string) (Tensor, bool) {
	t, ok := w.tensors[name]
	return t, ok
}

// Has reports whether the checkpoint holds the named tensor.
func (w *Weights) Has(name string) bool {
	_, ok := w.tensors[name]
	return ok
}

// HasShape reports whether it holds the named tensor in that shape.
func (w *Weights) HasShape(name string, shape ...int) bool {
	t, ok := w.tensors[name]
	return ok && t.checkShape(shape...) == nil
}

// Take returns a tensor that the model needs.
func (w *Weights) Take(name string) (Tensor, error) {
	t, ok := w.tensors[name]
	if !ok {
		return t, fmt.Errorf("%s: tensor %q is missing, and %s calls for it", w.Path, name, w.Description)
	}
	w.used[name], w.held = true, append(w.held, t)
	return t, nil
}

// Floats takes a tensor, as [Tensor.Array] returns it.
func (w *Weights) Floats(name string, shape ...int) (device.Array, error) {
	t, err := w.Take(name)
	if err != nil {
		return device.Array{}, err
	}
	return t.Array(shape...)
}

// Skip lets the named tensor, if there is one, go unused.
func (w *Weights) Skip(name string) { w.used[name] = true }

// Release frees the memory that reading the taken tensors took, so that a
// checkpoint is never in memory twice. They stay readable.
func (w *Weights) Release() {
	for _, t := range w.held {
		t.Release()
	}
	w.held = w.held[:0]
}

// CheckUsed refuses a tensor that was neither taken nor skipped: it belongs to
// mathematics that the model lacks.
func (w *Weights) CheckUsed() error {
	for _, name := range w.Names() {
		if !w.used[name] {
			return fmt.Errorf("%s: tensor %q has no place in the model that %s describes", w.tensors[name].Path(), name, w.Description)
		}
	}
	return nil
}

// Close unmaps the files.
func (w *Weights) Close() error {
	var err error
	for _, s := range w.shards {
		err = errors.Join(err, s.data.Unmap())
	}
	w.shards, w.tensors, w.held = nil, nil, nil
	return err
}

func (w *Weights) addIndex(path string) error {
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	data, err := ReadFile(path)
	if err != nil {
		return err
	}
	if err := configjson.Unmarshal(data, &index); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if len(index.WeightMap) == 0 {
		return fmt.Errorf("%s: weight_map lists no tensor", path)
	}
	dir := filepath.Dir(path)
	for _, file := range slices.Compact(slices.Sorted(maps.Values(index.WeightMap))) {
		if !filepath.IsLocal(file) {
			return fmt.Errorf("%s: shard %q is outside the model's folder", path, file)
		}
		if err := w.addShard(filepath.Join(dir, file)); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(index.WeightMap)) {
		want := filepath.Join(dir, index.WeightMap[name])
		if t, ok := w.tensors[name]; !ok || t.Path() != want {
			return fmt.Errorf("%s: tensor %q is missing, though %s puts it there", want, name, filepath.Base(path))
		}
	}
	return nil
}

func (w *Weights) addShard(path string) error {
	s, err := mapShard(path)
	if err != nil {
		return err
	}
	w.shards = append(w.shards, s)
	tensors, err := s.tensors()
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for _, t := range tensors {
		if other, ok := w.tensors[t.name]; ok {
			return fmt.Errorf("%s: tensor %q is also in %s", path, t.name, filepath.Base(other.Path()))
		}
		w.tensors[t.name] = t
	}
	return nil
}

// Package checkpoint reads the files of a model saved by transformers or by
// ModelSlim: config.json, and weights in one or several safetensors files. Each
// error is one line that names the file and the cause.
package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

// Weights is the memory-mapped tensors of a checkpoint.
type Weights struct {
	// Path is the file that lists the tensors: the index, or else the first.
	Path string

	shards  []*shard
	tensors map[string]Tensor
}

// Open maps the weights in dir, and reads only their headers.
func Open(dir string) (*Weights, error) {
	paths, err := findModelSlimWeights(dir)
	if len(paths) == 0 {
		paths = make([]string, 1)
		paths[0], err = findWeights(dir)
	}
	if err != nil {
		return nil, err
	}
	w := &Weights{Path: paths[0], tensors: map[string]Tensor{}}
	for _, path := range paths {
		add := w.addShard
		if strings.HasSuffix(path, indexSuffix) {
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

// Close unmaps the files.
func (w *Weights) Close() error {
	var err error
	for _, s := range w.shards {
		err = errors.Join(err, s.data.Unmap())
	}
	w.shards, w.tensors = nil, nil
	return err
}

func (w *Weights) addIndex(path string) error {
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	data, err := readFile(path)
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

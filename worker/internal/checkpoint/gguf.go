package checkpoint

import (
	"fmt"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const ggufHeader = "the file's header"

// OpenGGUF is [Open] for a GGUF file. The tensors have transformers' names, and the vectors
// its values. The matrices are as they are stored, for [Tensor.GGML] to return.
func OpenGGUF(path string) (*Weights, error) {
	file, err := gguf.Open(path)
	if err != nil {
		return nil, err
	}
	w := &Weights{Path: file.Paths[0], Description: ggufHeader, tensors: map[string]Tensor{}, used: map[string]bool{}}
	if err := w.addGGUF(file); err != nil {
		_ = w.Close() // The first error is the cause.
		return nil, err
	}
	return w, nil
}

func (w *Weights) addGGUF(file *gguf.File) error {
	for _, path := range file.Paths {
		s, err := mapShard(path)
		if err != nil {
			return err
		}
		w.shards = append(w.shards, s)
	}
	weights, err := file.Weights()
	if err != nil {
		return err
	}
	for i, stored := range weights {
		// The two formats have the same names for the floating-point types.
		t := Tensor{
			name: stored.Name, shard: w.shards[stored.Part], dtype: safetensors.DType(stored.Type.String()),
			from: int(stored.Start), to: int(stored.End), stored: &weights[i],
		}
		for _, n := range stored.Shape {
			t.shape = append(t.shape, uint64(n))
		}
		if t.to > len(t.shard.data) {
			return fmt.Errorf("%s: the file changed while it was being read", t.Path())
		}
		if other, ok := w.tensors[stored.Key]; ok {
			return fmt.Errorf("%s: tensors %q and %q are the same layer", t.Path(), t.name, other.name)
		}
		t.restoreVector()
		w.tensors[stored.Key] = t
	}
	return nil
}

// restoreVector undoes what the converter does to a norm or a bias.
func (t *Tensor) restoreVector() {
	const longest = 1 << 24 // No model's shape check passes a longer one.
	stored := t.stored
	if len(t.shape) != 1 || t.shape[0] > longest || !t.IsFloat() || !stored.PlusOne && !stored.Interleaved() {
		return
	}
	from := t.elements(0, stored.Shape[0]).Float32s()
	values := make([]float32, len(from))
	for i := range values {
		if values[i] = from[stored.StoredRow(i)]; stored.PlusOne {
			values[i]--
		}
	}
	t.dtype, t.restored = safetensors.F32, device.NewArray(plugin.Float32, len(values), values).Data
}

// GGML returns a matrix of a GGUF file without copying or reading it, if it has that shape.
func (t Tensor) GGML(rows, cols int) (gguf.Weight, []byte, error) {
	return *t.stored, t.data(), t.checkShape(rows, cols)
}

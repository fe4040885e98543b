// Package gguftest writes small GGUF files, well formed or not, whose tensors are zeros.
package gguftest

import (
	"encoding/binary"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// File is a header.
type File struct {
	// Keys holds a uint32, a bool, or an int32, a float32 or a string or a slice of them.
	Keys    map[string]any
	Tensors []Tensor
}

// Tensor has its outermost dimension first. Whatever its type, it takes 4 bytes an element.
type Tensor struct {
	Name  string
	Type  uint32
	Shape []uint64
}

// Llama returns a model with a tokenizer, and no tensor but its embedding.
func Llama() File {
	return File{
		Keys: map[string]any{
			"general.architecture": "llama", "llama.block_count": uint32(1), "llama.context_length": uint32(64),
			"llama.embedding_length": uint32(32), "llama.feed_forward_length": uint32(32), "llama.attention.head_count": uint32(2),
			"llama.attention.layer_norm_rms_epsilon": float32(1e-5),

			"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": []string{"a b"},
			"tokenizer.ggml.tokens": []string{"a", "b", "ab", "<|im_end|>"}, "tokenizer.ggml.token_type": []int32{1, 1, 1, 3},
		},
		Tensors: []Tensor{{Name: "token_embd.weight", Shape: []uint64{4, 32}}},
	}
}

// With returns a copy that has other keys. Nil removes one.
func (f File) With(keys map[string]any) File {
	f.Keys, f.Tensors = maps.Clone(f.Keys), slices.Clone(f.Tensors)
	maps.Copy(f.Keys, keys)
	maps.DeleteFunc(f.Keys, func(_ string, value any) bool { return value == nil })
	return f
}

// Split returns the model in two parts, of which the first has no tensors.
func (f File) Split() (first, second File) {
	keys := map[string]any{"split.no": uint32(0), "split.count": uint32(2), "split.tensors.count": int32(len(f.Tensors))}
	return File{Keys: f.Keys}.With(keys), File{Keys: keys, Tensors: f.Tensors}.With(map[string]any{"split.no": uint32(1)})
}

// Bytes returns the file in version 3.
func (f File) Bytes() []byte {
	b := put([]byte("GGUF"), uint32(3), uint64(len(f.Tensors)), uint64(len(f.Keys)))
	for _, key := range slices.Sorted(maps.Keys(f.Keys)) {
		b = putValue(put(b, key), f.Keys[key])
	}
	offset := uint64(0)
	for _, t := range f.Tensors {
		b = put(b, t.Name, uint32(len(t.Shape)))
		size := uint64(4)
		for _, n := range slices.Backward(t.Shape) {
			b, size = put(b, n), size*n
		}
		b, offset = put(b, t.Type, offset), offset+min((size+31)&^31, 1<<20)
	}
	return append(b, make([]byte, -len(b)&31+int(offset))...)
}

// Write returns the path of a new file.
func (f File) Write(t testing.TB) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "model.gguf")
	require.NoError(t, os.WriteFile(path, f.Bytes(), 0o600))
	return path
}

func putValue(b []byte, value any) []byte {
	const unsigned, signed, float, boolean, text, list uint32 = 4, 5, 6, 7, 8, 9
	switch v := value.(type) {
	case uint32:
		return put(b, unsigned, v)
	case int32:
		return put(b, signed, v)
	case float32:
		return put(b, float, v)
	case bool:
		return put(b, boolean, v)
	case []int32:
		return put(b, list, signed, uint64(len(v)), v)
	case []float32:
		return put(b, list, float, uint64(len(v)), v)
	case []string:
		b = put(b, list, text, uint64(len(v)))
		for _, s := range v {
			b = put(b, s)
		}
		return b
	}
	return put(b, text, value.(string))
}

func put(b []byte, values ...any) []byte {
	for _, value := range values {
		if s, ok := value.(string); ok {
			b = append(put(b, uint64(len(s))), s...)
		} else {
			b, _ = binary.Append(b, binary.LittleEndian, value) // The types all have fixed sizes.
		}
	}
	return b
}

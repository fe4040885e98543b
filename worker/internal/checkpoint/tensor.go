package checkpoint

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Tensor is a tensor in a mapped file.
type Tensor struct {
	name     string
	shard    *shard
	dtype    safetensors.DType
	shape    []uint64
	from, to int // Its bytes in the file.
	// restored takes the place of those bytes, unless it is nil.
	restored []byte
	// stored is nil unless the file is GGUF.
	stored *gguf.Weight
}

// Path returns the file that holds the tensor.
func (t Tensor) Path() string { return t.shard.path }

// IsFloat reports whether the tensor has a type that [Tensor.Array] takes.
func (t Tensor) IsFloat() bool { return FloatType(t.dtype) != "" }

// Array returns the tensor without copying or reading it, if it holds
// floating-point numbers in the shape that config.json implies. The last
// dimension gives the columns, so a vector is one row.
func (t Tensor) Array(shape ...int) (device.Array, error) {
	dtype := FloatType(t.dtype)
	if dtype == "" {
		return device.Array{}, fmt.Errorf("%s: tensor %q has type %s; only BF16, F16 and F32 are supported", t.Path(), t.name, t.dtype)
	}
	if err := t.checkShape(shape...); err != nil {
		return device.Array{}, err
	}
	a := device.Array{DType: dtype, Rows: 1, Cols: shape[len(shape)-1], Data: t.data()}
	for _, n := range shape[:len(shape)-1] {
		a.Rows *= n
	}
	return a, nil
}

func (t Tensor) data() []byte {
	if t.restored != nil {
		return t.restored
	}
	return t.shard.data[t.from:t.to:t.to]
}

func (t Tensor) checkShape(shape ...int) error {
	if !slices.EqualFunc(t.shape, shape, func(got uint64, want int) bool { return got == uint64(want) }) {
		source := ConfigFile
		if t.stored != nil {
			source = ggufHeader
		}
		return fmt.Errorf("%s: tensor %q has shape %v, but %s implies %v", t.Path(), t.name, t.shape, source, shape)
	}
	return nil
}

// Release frees the memory that reading the tensor took. It stays readable.
func (t Tensor) Release() { t.shard.release(t.from, t.to) }

// Equal reports whether both tensors have the same shape and floating-point
// values, in whatever types. It stops at the first difference, and leaves
// neither in memory.
func (t Tensor) Equal(u Tensor) bool {
	if FloatType(t.dtype) == "" || FloatType(u.dtype) == "" || !slices.Equal(t.shape, u.shape) {
		return false
	}
	const chunk = 1 << 20
	n := (t.to - t.from) / FloatType(t.dtype).Size()
	for from := 0; from < n; from += chunk {
		a, b := t.elements(from, min(from+chunk, n)), u.elements(from, min(from+chunk, n))
		equal := a.DType == b.DType && bytes.Equal(a.Data, b.Data) || slices.Equal(a.Float32s(), b.Float32s())
		t.Release()
		u.Release()
		if !equal {
			return false
		}
	}
	return true
}

// elements returns elements from to to-1 as one row.
func (t Tensor) elements(from, to int) device.Array {
	size := FloatType(t.dtype).Size()
	return device.Array{DType: FloatType(t.dtype), Rows: 1, Cols: to - from, Data: t.data()[from*size : to*size]}
}

// FloatType returns a file's type as devices name it, or "" if no model can use it.
func FloatType(dtype safetensors.DType) plugin.DType {
	switch dtype {
	case safetensors.BF16:
		return plugin.BFloat16
	case safetensors.F16:
		return plugin.Float16
	case safetensors.F32:
		return plugin.Float32
	}
	return ""
}

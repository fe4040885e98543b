package checkpoint

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/internal/safetensors"
)

// Int8s returns the bytes of an int8 matrix, without copying or reading them.
func (t Tensor) Int8s(rows, cols int) ([]byte, error) {
	if t.dtype != safetensors.I8 {
		return nil, fmt.Errorf("%s: tensor %q has type %s, but its quantization scheme calls for I8", t.Path(), t.name, t.dtype)
	}
	return t.data(), t.checkShape(rows, cols)
}

// Numbers returns the n parameters of a quantizer, which are a vector or one
// column, of floats or integers. An I64 is a float32 in the low word, which is
// how Ascend's matmul takes its scales.
func (t Tensor) Numbers(n int) ([]float64, error) {
	if !slices.Equal(t.shape, []uint64{uint64(n), 1}) && (len(t.shape) > 0 || n > 1) {
		if err := t.checkShape(n); err != nil {
			return nil, err
		}
	}
	data := t.data()
	var at func(i int) float64
	switch t.dtype {
	case safetensors.I8:
		at = func(i int) float64 { return float64(int8(data[i])) }
	case safetensors.I32:
		at = func(i int) float64 { return float64(int32(binary.LittleEndian.Uint32(data[4*i:]))) }
	case safetensors.I64, safetensors.U64:
		at = func(i int) float64 { return float64(math.Float32frombits(binary.LittleEndian.Uint32(data[8*i:]))) }
	case safetensors.BF16, safetensors.F16, safetensors.F32:
		values := t.elements(0, n).Float32s()
		at = func(i int) float64 { return float64(values[i]) }
	default:
		return nil, fmt.Errorf("%s: tensor %q has type %s, which no quantizer's parameter has", t.Path(), t.name, t.dtype)
	}
	numbers := make([]float64, n)
	for i := range numbers {
		numbers[i] = at(i)
	}
	return numbers, nil
}

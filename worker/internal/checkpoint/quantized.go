package checkpoint

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/internal/safetensors"
)

// Bytes returns a quantized tensor's bytes, without copying or reading them.
func (t Tensor) Bytes(dtype safetensors.DType, shape ...int) ([]byte, error) {
	if t.dtype != dtype {
		return nil, fmt.Errorf("%s: tensor %q has type %s, but its quantization scheme calls for %s", t.Path(), t.name, t.dtype, dtype)
	}
	return t.data(), t.checkShape(shape...)
}

// Int8s is [Tensor.Bytes] for an int8 matrix.
func (t Tensor) Int8s(rows, cols int) ([]byte, error) { return t.Bytes(safetensors.I8, rows, cols) }

// Scales returns a matrix of floats, or of UE8M0 bytes. Such a byte stands for a power
// of two, and holds its exponent plus 127.
func (t Tensor) Scales(rows, cols int) ([]float32, error) {
	if err := t.checkShape(rows, cols); err != nil {
		return nil, err
	}
	if t.IsFloat() {
		return t.elements(0, rows*cols).Float32s(), nil
	}
	if t.dtype != safetensors.U8 && t.dtype != safetensors.F8E8M0 {
		return nil, fmt.Errorf("%s: tensor %q has type %s, but its quantization scheme calls for floats or UE8M0 bytes", t.Path(), t.name, t.dtype)
	}
	scales := make([]float32, rows*cols)
	for i, exponent := range t.data() {
		if scales[i] = float32(math.NaN()); exponent != 255 {
			scales[i] = float32(math.Ldexp(1, int(exponent)-127))
		}
	}
	return scales, nil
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

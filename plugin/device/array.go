package device

import (
	"encoding/binary"
	"math"

	"github.com/belay-engine/belay/plugin"
)

// Array is a dense, row-major matrix of floating-point numbers in the process's
// own memory. Data is little-endian, may be unaligned and read-only, and is
// valid only during the call that it is passed to.
type Array struct {
	DType      plugin.DType
	Rows, Cols int
	Data       []byte
}

// NewArray returns a copy of values in rows of cols, rounded to dtype.
func NewArray(dtype plugin.DType, cols int, values []float32) Array {
	a := Array{DType: dtype, Rows: len(values) / cols, Cols: cols, Data: make([]byte, len(values)*dtype.Size())}
	Encode(a.Data, dtype, values)
	return a
}

// Slice returns rows from to to-1, without copying them.
func (a Array) Slice(from, to int) Array {
	row := a.Cols * a.DType.Size()
	a.Rows, a.Data = to-from, a.Data[from*row:to*row]
	return a
}

// Float32s returns a copy of the elements.
func (a Array) Float32s() []float32 {
	values := make([]float32, a.Rows*a.Cols)
	Decode(values, a.DType, a.Data)
	return values
}

// As returns the array rounded to dtype: a copy, unless it has that type already.
func (a Array) As(dtype plugin.DType) Array {
	if a.DType == dtype {
		return a
	}
	out := Array{DType: dtype, Rows: a.Rows, Cols: a.Cols, Data: make([]byte, a.Rows*a.Cols*dtype.Size())}
	row := make([]float32, a.Cols)
	for i := range a.Rows {
		Decode(row, a.DType, a.Slice(i, i+1).Data)
		Encode(out.Slice(i, i+1).Data, dtype, row)
	}
	return out
}

// Decode fills dst from the little-endian elements of a floating-point type in src.
func Decode(dst []float32, dtype plugin.DType, src []byte) {
	switch dtype {
	case plugin.BFloat16:
		for i := range dst {
			dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(src[2*i:])) << 16)
		}
	case plugin.Float16:
		for i := range dst {
			dst[i] = fromFloat16(binary.LittleEndian.Uint16(src[2*i:]))
		}
	default:
		for i := range dst {
			dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(src[4*i:]))
		}
	}
}

// Encode is the inverse of [Decode]. It rounds to nearest, ties to even.
func Encode(dst []byte, dtype plugin.DType, src []float32) {
	switch dtype {
	case plugin.BFloat16:
		for i, v := range src {
			binary.LittleEndian.PutUint16(dst[2*i:], toBFloat16(v))
		}
	case plugin.Float16:
		for i, v := range src {
			binary.LittleEndian.PutUint16(dst[2*i:], toFloat16(v))
		}
	default:
		for i, v := range src {
			binary.LittleEndian.PutUint32(dst[4*i:], math.Float32bits(v))
		}
	}
}

const (
	infinity32 = 0x7f800000
	infinity16 = 0x7c00
	// rebias moves an exponent between float16's bias and float32's.
	rebias = (127 - 15) << 23
)

func toBFloat16(v float32) uint16 {
	bits := math.Float32bits(v)
	if bits&^(1<<31) > infinity32 {
		return uint16(bits>>16) | 0x40 // Rounding could turn a NaN into infinity.
	}
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

func toFloat16(v float32) uint16 {
	bits := math.Float32bits(v)
	sign, abs := uint16(bits>>16)&0x8000, bits&^(1<<31)
	switch {
	case abs > infinity32:
		return sign | infinity16 | 0x200
	case abs >= (127+16)<<23:
		return sign | infinity16
	case abs < (127-14)<<23:
		// At 0.5 a float32's last bit is worth 2⁻²⁴, a subnormal float16's
		// unit, so the addition does the rounding.
		return sign | uint16(math.Float32bits(math.Float32frombits(abs)+0.5)-math.Float32bits(0.5))
	}
	return sign | uint16((abs-rebias+0xfff+abs>>13&1)>>13)
}

func fromFloat16(h uint16) float32 {
	sign, abs := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case abs >= infinity16:
		return math.Float32frombits(sign | infinity32 | abs<<13)
	case abs < 0x400:
		return math.Float32frombits(sign | math.Float32bits(float32(abs)*0x1p-24))
	}
	return math.Float32frombits(sign | (abs<<13 + rebias))
}

package quant

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	methodMXFP4 = "mxfp4"

	// A group is 32 weights of one row, two in each byte, that share a power of two.
	groupWeights, groupBytes = 32, 16
	exponentBias             = 127
	exponentNaN              = 255

	blocksSuffix, scalesSuffix = "_blocks", "_scales"
)

// mxfp4 is the format of gpt-oss. Only its experts are quantized, and
// [Checkpoint.Transposed] reads those.
type mxfp4 struct{ floats }

func (mxfp4) Scheme() Scheme { return Scheme{Widened: methodMXFP4} }

// mxfp4Matrix checks matrix i of the n in a pair of tensors, which have a row per
// output. Bfloat16 holds every weight exactly.
func (c *Checkpoint) mxfp4Matrix(part device.LinearPart, i, n, rows, cols int) (Matrix, error) {
	blocks, err := c.Take(part.Name + blocksSuffix)
	if err != nil {
		return Matrix{}, err
	}
	if cols%groupWeights != 0 {
		return Matrix{}, fmt.Errorf("%s: %s has %d inputs, but MXFP4 packs them in groups of %d", blocks.Path(), part.Name, cols, groupWeights)
	}
	codes, err := blocks.Bytes(safetensors.U8, n, rows, cols/groupWeights, groupBytes)
	if err != nil {
		return Matrix{}, err
	}
	scales, err := c.Take(part.Name + scalesSuffix)
	if err != nil {
		return Matrix{}, err
	}
	exponents, err := scales.Bytes(safetensors.U8, n, rows, cols/groupWeights)
	if err != nil {
		return Matrix{}, err
	}
	groups := rows * cols / groupWeights
	codes, exponents = codes[i*groups*groupBytes:], exponents[i*groups:][:groups]
	if bytes.IndexByte(exponents, exponentNaN) >= 0 {
		return Matrix{}, fmt.Errorf("%s: tensor %q holds %d, which as an MXFP4 scale means NaN", scales.Path(), part.Name+scalesSuffix, exponentNaN)
	}
	return computedMatrix(part, plugin.BFloat16, rows, cols, func(w device.Array) { widenMXFP4(w, codes, exponents) }), nil
}

// widenMXFP4 takes a byte's first weight from its low half.
func widenMXFP4(w device.Array, codes, exponents []byte) {
	tables, across := mxfp4Tables(), w.Cols/groupWeights
	inParallel(w.Rows, w.Rows*w.Cols, func(row int) {
		for group := row * across; group < (row+1)*across; group++ {
			table, dst := &tables[exponents[group]], (*[2 * groupWeights]byte)(w.Data[group*2*groupWeights:])
			for i, pair := range (*[groupBytes]byte)(codes[group*groupBytes:]) {
				binary.LittleEndian.PutUint32(dst[4*i:], uint32(table[pair&15])|uint32(table[pair>>4])<<16)
			}
		}
	})
}

// mxfp4Tables returns the bfloat16 for each exponent and each E2M1 code.
func mxfp4Tables() *[256][16]uint16 {
	var tables [256][16]uint16
	for exponent := range exponentNaN {
		scale := float32(math.Ldexp(1, exponent-exponentBias))
		for code, v := range [...]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6} {
			bits := uint16(math.Float32bits(v*scale) >> 16)
			tables[exponent][code], tables[exponent][8|code] = bits, 0x8000|bits
		}
	}
	return &tables
}

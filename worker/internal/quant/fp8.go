package quant

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const methodFP8 = "fp8"

// fp8 is the format of DeepSeek, MiniMax and Qwen: E4M3 weights, with a scale for each
// block. The blocks at a matrix's lower and right edges may be cut short.
type fp8 struct {
	floats
	block blockSize
	// dtype is what the weights are widened to.
	dtype plugin.DType
}

type blockSize struct{ rows, cols int }

// fp8Block returns the size of a block, and refuses the other kinds of FP8 checkpoint.
func (c Config) fp8Block() (blockSize, error) {
	for _, only := range [...]struct{ key, value string }{{"fmt", "e4m3"}, {"activation_scheme", "dynamic"}, {"expert_dtype", "fp8"}} {
		if v := c[only.key]; v != nil && v != only.value {
			return blockSize{}, fmt.Errorf("%s %q in quantization_config is not supported, only %q", only.key, fmt.Sprint(v), only.value)
		}
	}
	stated := c["weight_block_size"]
	if stated == nil {
		return blockSize{}, fmt.Errorf("quantization_config (method %q) has no weight_block_size, but only FP8 with a scale per block is supported", methodFP8)
	}
	list, _ := stated.([]any)
	var sizes []int
	for _, v := range list {
		if n, _ := v.(float64); integerIn(1, math.MaxInt32).holds(n) {
			sizes = append(sizes, int(n))
		}
	}
	if len(list) != 2 || len(sizes) != 2 {
		return blockSize{}, fmt.Errorf("weight_block_size in quantization_config is %q, but must be two positive whole numbers", fmt.Sprint(stated))
	}
	return blockSize{sizes[0], sizes[1]}, nil
}

func (*fp8) Scheme() Scheme { return Scheme{Widened: methodFP8} }

// Matrix goes by the weight's type, since publishers disagree on how to list the
// layers that they left unconverted.
func (f *fp8) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	t, err := f.weights.Take(layer + ".weight")
	if err != nil || t.IsFloat() {
		return f.floats.Matrix(layer, rows, cols, bias)
	}
	codes, err := t.Bytes(safetensors.F8E4M3, rows, cols)
	if err != nil {
		return Matrix{}, err
	}
	scales, err := f.scales(layer+".weight_scale_inv", rows, cols)
	part := device.LinearPart{Name: layer}
	if err == nil && bias {
		part.Bias, err = f.weights.Floats(layer+".bias", rows)
	}
	return computedMatrix(part, f.dtype, rows, cols, func(w device.Array) { f.widen(w, codes, scales) }), err
}

// scales takes the scale of each block of a matrix, row by row.
func (f *fp8) scales(name string, rows, cols int) ([]float32, error) {
	t, err := f.weights.Take(name)
	if err != nil {
		return nil, err
	}
	scales, err := t.Scales(ceilDiv(rows, f.block.rows), ceilDiv(cols, f.block.cols))
	if err != nil {
		return nil, fmt.Errorf("%w, for blocks of %d by %d", err, f.block.rows, f.block.cols)
	}
	for _, scale := range scales {
		if err := scaleFrom(0).check(t, name, float64(scale)); err != nil {
			return nil, err
		}
	}
	return scales, nil
}

// widen multiplies in float32 and rounds once, as transformers does. A block has only
// 256 distinct results, so each weight costs one lookup.
func (f *fp8) widen(w device.Array, codes []byte, scales []float32) {
	values, across, size := e4m3Values(), ceilDiv(w.Cols, f.block.cols), w.DType.Size()
	inParallel(len(scales), len(codes), func(block int) {
		var scaled [256]float32
		var table [256 * 4]byte
		for code, v := range &values {
			scaled[code] = v * scales[block]
		}
		device.Encode(table[:], w.DType, scaled[:])
		top, left := block/across*f.block.rows, block%across*f.block.cols
		width := min(f.block.cols, w.Cols-left)
		for row := top; row < min(top+f.block.rows, w.Rows); row++ {
			at := row*w.Cols + left
			lookUp(w.Data[at*size:][:width*size], codes[at:][:width], &table)
		}
	})
}

// lookUp sets each element of dst, of 2 or 4 bytes, to its code's entry in the table.
func lookUp(dst, codes []byte, table *[256 * 4]byte) {
	le := binary.LittleEndian
	if len(dst) == 4*len(codes) {
		for i, code := range codes {
			le.PutUint32(dst[4*i:], le.Uint32(table[4*int(code):]))
		}
		return
	}
	entry := func(code byte) uint64 { return uint64(le.Uint16(table[2*int(code):])) }
	for ; len(codes) >= 4 && len(dst) >= 8; dst, codes = dst[8:], codes[4:] {
		le.PutUint64(dst, entry(codes[0])|entry(codes[1])<<16|entry(codes[2])<<32|entry(codes[3])<<48)
	}
	for i, code := range codes {
		le.PutUint16(dst[2*i:], uint16(entry(code)))
	}
}

// e4m3Values returns the number that each code stands for: a sign, 4 bits of exponent
// with a bias of 7, and 3 of mantissa. There is no infinity, and one NaN of each sign.
func e4m3Values() (values [256]float32) {
	for code := range 0x80 {
		exponent, mantissa := code>>3, code&7
		if exponent > 0 {
			mantissa += 8
		}
		values[code] = float32(math.Ldexp(float64(mantissa), cmp.Or(exponent, 1)-7-3))
		values[0x80|code] = -values[code]
	}
	values[0x7f], values[0xff] = float32(math.NaN()), float32(math.NaN())
	return values
}

package quant

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const methodFP8 = "fp8"

// fp8 is the format of DeepSeek, MiniMax and Qwen: E4M3 weights, with a scale for each
// block. The blocks at a matrix's lower and right edges may be cut short.
type fp8 struct {
	floats
	// blocks lists the sizes that a layer's blocks may have, and scale ends their scales' name.
	blocks []blockSize
	scale  string
	// dtype is what the weights are widened to.
	dtype plugin.DType
}

// blockSize has a zero where a block spans the matrix.
type blockSize struct{ rows, cols int }

func perTensor() blockSize { return blockSize{} }

func (c Config) fp8() (newFormat, error) {
	f := fp8{blocks: []blockSize{perTensor()}, scale: ".weight_scale", dtype: plugin.BFloat16}
	err := cmp.Or(c.only("fmt", "e4m3"), c.only("activation_scheme", "dynamic", "static"), c.only("expert_dtype", "fp8"))
	if stated := c["weight_block_size"]; stated != nil && err == nil {
		f.scale = ".weight_scale_inv"
		f.blocks[0], err = parseBlock(stated)
	}
	return func(w *checkpoint.Weights) Format { f.floats = floats{w}; return &f }, err
}

func parseBlock(stated any) (blockSize, error) {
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

func (f *fp8) widenTo(dtype plugin.DType) { f.dtype = dtype }

// Matrix goes by the weight's type, since publishers disagree on how to list the
// layers that they left unconverted.
func (f *fp8) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	t, err := f.weights.Take(layer + ".weight")
	if err != nil || t.IsFloat() || len(f.blocks) == 0 {
		return f.floats.Matrix(layer, rows, cols, bias)
	}
	codes, err := t.Bytes(safetensors.F8E4M3, rows, cols)
	if err != nil {
		return Matrix{}, err
	}
	// Activations are not quantized.
	f.weights.Skip(layer + ".input_scale")
	scales, err := firstFit(f.blocks, func(b blockSize) (blockScales, error) { return f.scales(layer+f.scale, b, rows, cols) })
	part := device.LinearPart{Name: layer}
	if err == nil && bias {
		part.Bias, err = f.weights.Floats(layer+".bias", rows)
	}
	return computedMatrix(part, f.dtype, rows, cols, func(w device.Array) { scales.widen(w, codes) }), err
}

// blockScales holds the scale of each block of a matrix, row by row.
type blockScales struct {
	block  blockSize
	values []float32
}

func (f *fp8) scales(name string, block blockSize, rows, cols int) (blockScales, error) {
	if block == perTensor() {
		// Bands of rows give the threads something to share.
		const band = 64
		scale, err := numbers[float32](f.weights, name, 1, scaleFrom(0))
		return blockScales{blockSize{band, cols}, slices.Repeat(scale, ceilDiv(rows, band))}, err
	}
	t, err := f.weights.Take(name)
	if err != nil {
		return blockScales{}, err
	}
	block.cols = cmp.Or(block.cols, cols)
	scales, err := t.Scales(ceilDiv(rows, block.rows), ceilDiv(cols, block.cols))
	if err != nil {
		return blockScales{}, fmt.Errorf("%w, for blocks of %d by %d", err, block.rows, block.cols)
	}
	valid := scaleFrom(0)
	for _, scale := range scales {
		if err := valid.check(t, name, float64(scale)); err != nil {
			return blockScales{}, err
		}
	}
	return blockScales{block, scales}, nil
}

// widen multiplies in float32 and rounds once, as transformers does. A block has only
// 256 distinct results, so each weight costs one lookup.
func (s blockScales) widen(w device.Array, codes []byte) {
	values, across, size := e4m3Values(), ceilDiv(w.Cols, s.block.cols), w.DType.Size()
	inParallel(len(s.values), len(codes), func(block int) {
		var scaled [256]float32
		var table [256 * 4]byte
		for code, v := range &values {
			scaled[code] = v * s.values[block]
		}
		device.Encode(table[:], w.DType, scaled[:])
		top, left := block/across*s.block.rows, block%across*s.block.cols
		width := min(s.block.cols, w.Cols-left)
		for row := top; row < min(top+s.block.rows, w.Rows); row++ {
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

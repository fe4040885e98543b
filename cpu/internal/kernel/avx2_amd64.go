package kernel

import (
	"golang.org/x/sys/cpu"

	"github.com/belay-engine/belay/plugin"
)

func accelerated() []Set {
	const f16c = 1 << 29
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA || features()&f16c == 0 {
		return nil
	}
	narrow := avx2{newTiled()}
	narrow.coded = newCodedTiles()
	narrow.int16.shared = [...]sharedTile{4: sharedI16x5, sharedI16x6}
	narrow.int12 = tiles{
		matmul: [...]matmulTile{matmulI12x1, matmulI12x2, matmulI12x3, matmulI12x4, matmulI12x5, matmulI12x6},
		wide:   [...]wideTile{wideI12x1, wideI12x2, wideI12x3},
		unpack: unpackI12,
	}
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL && cpu.X86.HasAVX512VNNI {
		wide := avx512{narrow}
		wide.attend = attendTiles{blockRows, blockPanels, keyProduct512, valueProduct512, columnSoftmax512}
		return []Set{&wide, &narrow}
	}
	return []Set{&narrow}
}

// avx2 needs AVX2, FMA and F16C.
type avx2 struct{ tiled }

func (*avx2) Name() string { return "avx2" }

func (*avx2) Prefers() Quantization { return Int12 }

func (*avx2) QuantizeWeights(dst, src Panels) {
	type quantizers = [3]func(dst, src *byte)
	byBits, search := quantizers{quantizeF32ToI8, quantizeF32ToI12, quantizeF32ToI16}, searchF32
	switch src.DType {
	case plugin.BFloat16:
		byBits, search = quantizers{quantizeBF16ToI8, quantizeBF16ToI12, quantizeBF16ToI16}, searchBF16
	case plugin.Float16:
		byBits, search = quantizers{quantizeF16ToI8, quantizeF16ToI12, quantizeF16ToI16}, searchF16
	}
	if dst.coded() {
		searchPanel(dst, src, search)
		return
	}
	quantize := byBits[(dst.Quantization-Int8)/4]
	dstSize, srcSize := dst.Quantization.groupBytes(), groupWeights*src.DType.Size()
	for g := range src.K / GroupInputs {
		quantize(first(dst.Data[g*dstSize:], dstSize), first(src.Data[g*srcSize:], srcSize))
	}
}

func newCodedTiles() [9]codedTiles {
	bytes := [...]codedTile{matmulBytesx1, matmulBytesx2, matmulBytesx3, matmulBytesx4, matmulBytesx5, matmulBytesx6}
	return [...]codedTiles{
		2: {bytes, [...]wideCodedTile{wideQ2x1, wideQ2x2, wideQ2x3}, unpackQ2},
		3: {bytes, [...]wideCodedTile{wideQ3x1, wideQ3x2, wideQ3x3}, unpackQ3},
		4: {bytes, [...]wideCodedTile{wideQ4x1, wideQ4x2, wideQ4x3}, unpackQ4},
		5: {bytes, [...]wideCodedTile{wideQ5x1, wideQ5x2, wideQ5x3}, unpackQ5},
		6: {bytes, [...]wideCodedTile{wideQ6x1, wideQ6x2, wideQ6x3}, unpackQ6},
		8: {
			matmul: [...]codedTile{matmulQ8x1, matmulQ8x2, matmulQ8x3, matmulQ8x4, matmulQ8x5, matmulQ8x6},
			wide:   [...]wideCodedTile{wideQ8x1, wideQ8x2, wideQ8x3},
		},
	}
}

func (*avx2) QuantizeRow(out, x []float32, f RowFormat) {
	unit := GroupInputs
	if f.coding.Bits != 0 {
		unit = BlockInputs
	}
	whole := len(x) / unit
	f.quantize(first(out, f.Len(len(x))), &x[0], whole)
	if rest := x[whole*unit:]; len(rest) > 0 {
		var padded [GroupInputs]float32
		copy(padded[:], rest)
		f.quantize(&out[f.Len(whole*unit)], &padded[0], 1)
	}
}

// quantize does n whole groups or blocks.
func (f RowFormat) quantize(out, x *float32, n int) {
	switch c := f.coding; {
	case c.Bits == 0:
		quantizeRow(out, x, n)
	case c.run() == BlockInputs:
		quantizeBytesBy32(out, x, n, -int32(c.zero()), -c.half())
	default:
		quantizeBytesBy16(out, x, n, -int32(c.zero()), -c.half())
	}
}

func (*avx2) Softmax(x []float32) (peak, sum float32) { return softmax(&x[0], len(x)) }

func (*avx2) Scale(out, x []float32, a float32) { scale(first(out, len(x)), &x[0], len(x), a) }

func (*avx2) Blend(out, x, y []float32, a float32) {
	blend(first(out, len(x)), &x[0], first(y, len(x)), len(x), a)
}

func (*avx2) MulAdd(sums, x, y []float32) {
	mulAdd(first(sums, len(x)), &x[0], first(y, len(x)), len(x))
}

func (*avx2) AddReLU(sums, x []float32, a float32) { addReLU(first(sums, len(x)), &x[0], len(x), a) }

func (*avx2) RMSNorm(out, x, weight []float32, eps float32) {
	rmsNorm(first(out, len(x)), &x[0], first(weight, len(x)), len(x), float32(len(x)), eps)
}

func (*avx2) Rotate(out, x, table []float32) {
	rotate(first(out, len(x)), &x[0], first(table, len(x)), len(x)/2)
}

func (*avx2) SwiGLU(out, gate, up []float32) {
	swiGLU(first(out, len(gate)), &gate[0], first(up, len(gate)), len(gate))
}

func (*avx2) GLU(out, gate, up []float32, a Activation) {
	glu(first(out, len(gate)), &gate[0], first(up, len(gate)), len(gate), a.Linear, a.Cubic, a.Limit, -a.Limit, a.Shift)
}

func (*avx2) SigmoidGate(out, gate, x []float32) {
	sigmoidGate(first(out, len(gate)), &gate[0], first(x, len(gate)), len(gate))
}

func (*avx2) GELU(out, x []float32, approximate bool) {
	terms := geluTerms(approximate)
	gelu(first(out, len(x)), &x[0], &terms[0], len(x))
}

func (*avx2) LayerNorm(out, x, weight, bias []float32, eps float32) {
	layerNorm(first(out, len(x)), &x[0], first(weight, len(x)), first(bias, len(x)), len(x), float32(len(x)), eps)
}

func (*avx2) ToFloat16(out []byte, x []float32) {
	toFloat16(first(out, 2*((len(x)+7)&^7)), &x[0], len(x))
}

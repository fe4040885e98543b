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
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL && cpu.X86.HasAVX512VNNI {
		return []Set{&avx512{narrow}, &narrow}
	}
	return []Set{&narrow}
}

// avx2 needs AVX2, FMA and F16C.
type avx2 struct{ tiled }

func (*avx2) Name() string { return "avx2" }

func (*avx2) QuantizeWeights(dst, src Panels) {
	quantize, toInt16 := quantizeF32ToI8, quantizeF32ToI16
	switch src.DType {
	case plugin.BFloat16:
		quantize, toInt16 = quantizeBF16ToI8, quantizeBF16ToI16
	case plugin.Float16:
		quantize, toInt16 = quantizeF16ToI8, quantizeF16ToI16
	}
	if dst.Quantization == Int16 {
		quantize = toInt16
	}
	dstSize, srcSize := dst.Quantization.groupBytes(), groupWeights*src.DType.Size()
	for g := range src.K / GroupInputs {
		quantize(first(dst.Data[g*dstSize:], dstSize), first(src.Data[g*srcSize:], srcSize))
	}
}

func (*avx2) QuantizeRow(out, x []float32) {
	whole := len(x) / GroupInputs
	quantizeRow(first(out, QuantizedLen(len(x))), &x[0], whole)
	if rest := x[whole*GroupInputs:]; len(rest) > 0 {
		var padded [GroupInputs]float32
		copy(padded[:], rest)
		quantizeRow(&out[whole*groupWords], &padded[0], 1)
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

func (*avx2) ToFloat16(out []byte, x []float32) {
	toFloat16(first(out, 2*((len(x)+7)&^7)), &x[0], len(x))
}

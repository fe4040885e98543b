package quant

import (
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// groupedMatrix returns a layer whose weights are part.Quantized. dtype is the type that
// the layer is meant to run in, and counts towards the choice of --dtype auto.
func groupedMatrix(part device.LinearPart, dtype plugin.DType) Matrix {
	return Matrix{DType: dtype, Grouped: true, HasBias: part.Bias.Data != nil, Read: func() device.LinearPart { return part }}
}

// Widen returns part with floats of that type in the place of any Quantized weights.
func Widen(part device.LinearPart, dtype plugin.DType) device.LinearPart {
	const band = 64
	q := part.Quantized
	if q == nil {
		return part
	}
	w := device.Array{DType: dtype, Rows: q.Rows, Cols: q.Cols, Data: make([]byte, q.Rows*q.Cols*dtype.Size())}
	inParallel(ceilDiv(q.Rows, band), q.Rows*q.Cols, func(i int) {
		first, rows := i*band, *q
		rows.Rows = min(band, q.Rows-first)
		rows.ReadRow = func(row int, codes []int8, scales, offsets []float32) { q.ReadRow(first+row, codes, scales, offsets) }
		copy(w.Slice(first, first+rows.Rows).Data, rows.Dequantize(dtype).Data)
	})
	part.Weight, part.Quantized = w, nil
	return part
}

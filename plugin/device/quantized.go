package device

import "github.com/belay-engine/belay/plugin"

// WeightOnly is a [Device] that keeps a checkpoint's weights as small integers, and
// multiplies them with floating-point inputs. It may round those to 8 bits, with a scale for
// each short run. Any other device, and any layer that this one declines, gets the same
// weights as floats.
type WeightOnly interface {
	// TakesQuantized reports whether NewLinear can be given spec, of which at least
	// one part has Quantized weights. It is given only their forms and sizes: there is
	// no ReadRow, and a Weight has no Data. Memory is planned by its answers.
	TakesQuantized(spec LinearSpec) bool

	// TakesQuantizedExperts is the same for a layer whose experts all have the forms
	// and sizes of e. A device that is not a [MoE] is never asked.
	TakesQuantizedExperts(e Expert) bool
}

// QuantizedWeight is a matrix of small integers, with a row per output. Each run of
// GroupSize inputs in a row is a group, and a weight is
//
//	its code · its group's scale + its group's offset.
type QuantizedWeight struct {
	// Bits is from 2 to 8. A code is at least -2^(Bits-1), and below 2^(Bits-1).
	Bits int
	// GroupSize divides Cols, and may equal it.
	GroupSize int
	// HasOffsets is false if every offset is zero.
	HasOffsets bool
	Rows, Cols int

	// ReadRow writes a row's Cols codes, and a scale and an offset for each of its
	// groups. Without HasOffsets it leaves offsets alone, which may then be nil. Calls
	// may be concurrent, and are valid for as long as an [Array]'s Data would be.
	ReadRow func(row int, codes []int8, scales, offsets []float32)
}

// Groups returns the number of groups in a row.
func (q *QuantizedWeight) Groups() int { return q.Cols / q.GroupSize }

// Dequantize computes the weights in float32, and rounds them to dtype.
func (q *QuantizedWeight) Dequantize(dtype plugin.DType) Array {
	rowBytes := q.Cols * dtype.Size()
	a := Array{DType: dtype, Rows: q.Rows, Cols: q.Cols, Data: make([]byte, q.Rows*rowBytes)}
	codes, weights := make([]int8, q.Cols), make([]float32, q.Cols)
	scales, offsets := make([]float32, q.Groups()), make([]float32, q.Groups())
	for row := range q.Rows {
		q.ReadRow(row, codes, scales, offsets)
		for g, scale := range scales {
			for i := g * q.GroupSize; i < (g+1)*q.GroupSize; i++ {
				// The conversion rules out a fused multiply-add, so that every processor agrees.
				weights[i] = float32(float32(codes[i])*scale) + offsets[g]
			}
		}
		Encode(a.Data[row*rowBytes:][:rowBytes], dtype, weights)
	}
	return a
}

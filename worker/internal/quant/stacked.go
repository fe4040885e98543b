package quant

import (
	"github.com/belay-engine/belay/plugin/device"
)

// HasStacked reports whether the checkpoint holds the tensor, or its MXFP4 form.
func (c *Checkpoint) HasStacked(tensor string) bool {
	return c.Has(tensor) || c.Has(tensor+blocksSuffix)
}

// Stacked is [Format.Matrix] for matrix i of the n that one floating-point tensor
// holds, as transformers 5 keeps a layer's experts.
func (c *Checkpoint) Stacked(tensor string, i, n, rows, cols int) (Matrix, error) {
	all, err := c.Floats(tensor, n, rows, cols)
	if err != nil {
		return Matrix{}, err
	}
	return floatMatrix(device.LinearPart{Name: tensor, Weight: all.Slice(i*rows, (i+1)*rows)}), nil
}

// Transposed is [Checkpoint.Stacked] for the experts of gpt-oss: a floating-point tensor
// of shape [n, cols, rows], or its MXFP4 form. The bias is row i of tensor+"_bias".
func (c *Checkpoint) Transposed(tensor string, i, n, rows, cols int) (Matrix, error) {
	biases, err := c.Floats(tensor+"_bias", n, rows)
	if err != nil {
		return Matrix{}, err
	}
	part := device.LinearPart{Name: tensor, Bias: biases.Slice(i, i+1)}
	if c.Has(tensor+blocksSuffix) || c.Has(tensor+scalesSuffix) {
		return c.mxfp4Matrix(part, i, n, rows, cols)
	}
	return c.transposed(part, i, n, rows, cols)
}

// StackedTransposed is [Checkpoint.Stacked] for a tensor of shape [n, cols, rows].
func (c *Checkpoint) StackedTransposed(tensor string, i, n, rows, cols int) (Matrix, error) {
	return c.transposed(device.LinearPart{Name: tensor}, i, n, rows, cols)
}

func (c *Checkpoint) transposed(part device.LinearPart, i, n, rows, cols int) (Matrix, error) {
	all, err := c.Floats(part.Name, n, cols, rows)
	if err != nil {
		return Matrix{}, err
	}
	stored := all.Slice(i*cols, (i+1)*cols)
	return computedMatrix(part, stored.DType, rows, cols, func(w device.Array) { transpose(w, stored) }), nil
}

// transpose fills dst in bands of rows, so that it uses each cache line of src whole.
func transpose(dst, src device.Array) {
	const band = 32
	size := dst.DType.Size()
	inParallel(ceilDiv(dst.Rows, band), dst.Rows*dst.Cols, func(i int) {
		first, stride := i*band, dst.Cols*size
		for col := range dst.Cols {
			from := src.Data[(col*src.Cols+first)*size:][:min(band, dst.Rows-first)*size]
			for at := first*stride + col*size; len(from) > 0; at, from = at+stride, from[size:] {
				if size == 2 {
					*(*[2]byte)(dst.Data[at:]) = [2]byte(from)
				} else {
					*(*[4]byte)(dst.Data[at:]) = [4]byte(from)
				}
			}
		}
	})
}

//go:build linux && cgo

package ascend

import (
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

var _ device.Joiner = (*dev)(nil)

// stridedInputs is what a device needs to read columns of a joined matmul's result.
type stridedInputs struct {
	tried
	// copies are dense: RoPE needs two at once.
	copies [2]scratch
}

// Joins wants parts of one form, and a release whose operators take strided inputs.
func (d *dev) Joins(spec device.LinearSpec) bool {
	first, outputs := spec.Parts[0], 0
	for _, p := range spec.Parts {
		if (p.Int8 == nil) != (first.Int8 == nil) || p.Int8 != nil && p.Int8.Input != first.Int8.Input {
			return false
		}
		outputs += p.Weight.Rows
	}
	if _, ok := formOf(spec.Parts); !ok && !allFloats(spec.Parts) || d.scheme == schemeInt4 && outputs > cann.MaxWeightOnlyWidth {
		return false
	}
	wider := func(p device.LinearPart) bool { return p.Quantized != nil && p.Quantized.Bits != first.Quantized.Bits }
	return !slices.ContainsFunc(spec.Parts, wider) && d.strided.accepts(d, d.offerStrided)
}

// offerStrided calls each operator that may be given columns.
func (d *dev) offerStrided() {
	const rows, head, cols = 2, headSizeUnit, 2 * headSizeUnit
	dense, x := d.placeholder(d.dtype, rows, cols), d.placeholder(d.dtype, rows, 2*cols).Columns(0, cols)
	indices := d.placeholder(plugin.Int32, rows, 1)
	d.RoPE(dense, dense, x, x, d.placeholder(plugin.Int64, rows, 1), d.placeholder(d.dtype, rows, head))
	d.RMSNorm(dense.Reshape(head), x, d.placeholder(d.dtype, 1, head), 1e-6)
	d.Gather(dense, x, indices)
	d.stream.Sigmoid(matrix(dense), matrix(x))
	d.stream.Scatter(matrix(dense), matrix(indices), matrix(x))
}

// dense returns x, or if that is strided a copy in one of the two buffers for them.
func (d *dev) dense(x device.Tensor, buffer int) device.Tensor {
	if x.Stride == 0 {
		return x
	}
	out := d.borrow(&d.strided.copies[buffer], x.DType, x.Rows, x.Cols)
	d.stream.Broadcast(matrix(out), matrix(x))
	return out
}

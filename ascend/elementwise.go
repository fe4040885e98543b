//go:build linux && cgo

package ascend

import "github.com/belay-engine/belay/plugin/device"

var _ device.Elementwise = (*dev)(nil)

// Combine takes one launch, unless both factors differ from 1.
func (d *dev) Combine(out, x, y device.Tensor, a, b float32) {
	switch {
	case y.Rows == 0:
		d.stream.Scale(matrix(out), matrix(x), a)
	case a == 1:
		d.stream.Add(matrix(out), matrix(x), matrix(y), b)
	case b == 1:
		d.stream.Add(matrix(out), matrix(y), matrix(x), a)
	default:
		d.stream.Scale(matrix(out), matrix(x), a)
		d.stream.AddTo(matrix(out), matrix(y), b)
	}
}

func (d *dev) SigmoidGate(out, x, gate device.Tensor) {
	factors := matrix(d.borrow(&d.gates, gate.DType, gate.Rows, gate.Cols))
	d.stream.Sigmoid(factors, matrix(gate))
	d.stream.Mul(matrix(out), matrix(x), factors)
}

func (d *dev) SliceColumns(out, x device.Tensor, first int) {
	d.stream.Copy(matrix(out), vector(x.Reshape(1).Slice(first, x.Len())), x.Cols, 1)
}

//go:build linux && cgo

package ascend

import "github.com/belay-engine/belay/plugin/device"

var _ device.Activations = (*dev)(nil)

func (d *dev) GeGLU(out, x device.Tensor) {
	d.stream.GeGLU(matrix(out), matrix(d.borrow(&d.gates, out.DType, out.Rows, out.Cols)), matrix(x))
}

func (d *dev) SiLUGate(out, x, gate device.Tensor) {
	factors := matrix(d.borrow(&d.gates, gate.DType, gate.Rows, gate.Cols))
	d.stream.SiLU(factors, matrix(gate))
	d.stream.Mul(matrix(out), matrix(x), factors)
}

func (d *dev) LayerNorm(out, x, weight, bias device.Tensor, eps float32) {
	d.stream.LayerNorm(matrix(out), matrix(x), vector(weight), vector(bias), float64(eps))
}

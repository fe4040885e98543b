package cpu

import (
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

func (d *dev) Combine(out, x, y device.Tensor, a, b float32) {
	args := operands{out: matrix(out), x: matrix(x), a: a, b: b}
	if y.Rows > 0 {
		args.x2 = matrix(y)
	}
	d.eachRow(args, func(j *rowJob, _, row int) {
		out, x := j.out.Row(row), j.x.Row(row)
		if j.a != 1 || j.x2.Rows == 0 {
			j.kernels.Scale(out, x, j.a)
			x = out
		}
		if j.x2.Rows > 0 {
			j.kernels.Blend(out, x, j.x2.Row(row), j.b)
		}
	})
}

func (d *dev) SigmoidGate(out, x, gate device.Tensor) {
	d.eachRow(operands{out: matrix(out), x: matrix(x), x2: matrix(gate)}, func(j *rowJob, _, row int) {
		out, x, gate := j.out.Row(row), j.x.Row(row), j.x2.Row(row)
		if len(gate) == 1 {
			j.kernels.Scale(out, x, sigmoid(gate[0]))
		} else {
			j.kernels.SigmoidGate(out, gate, x)
		}
	})
}

func sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

func (d *dev) SliceColumns(out, x device.Tensor, first int) {
	if out.Rows == 0 {
		return
	}
	d.eachRow(operands{out: matrix(out), x: matrix(x).Columns(first, first+out.Cols)}, func(j *rowJob, _, row int) {
		copy(j.out.Row(row), j.x.Row(row))
	})
}

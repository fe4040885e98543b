package cpu

import (
	"math"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
)

func (d *dev) GeGLU(out, x device.Tensor) {
	d.eachRow(operands{out: matrix(out), x: matrix(x)}, func(j *rowJob, _, row int) {
		gelu, both := kernel.Activation{Linear: kernel.TanhLinear, Cubic: kernel.TanhCubic, Limit: float32(math.Inf(1))}, j.x.Row(row)
		j.kernels.GLU(j.out.Row(row), both[:j.out.Cols], both[j.out.Cols:], gelu)
	})
}

func (d *dev) GELU(out, x device.Tensor, approximate bool) {
	d.eachRow(operands{out: matrix(out), x: matrix(x), approximate: approximate}, func(j *rowJob, _, row int) {
		j.kernels.GELU(j.out.Row(row), j.x.Row(row), j.approximate)
	})
}

func (d *dev) SiLUGate(out, x, gate device.Tensor) {
	d.eachRow(operands{out: matrix(out), x: matrix(x), x2: matrix(gate)}, func(j *rowJob, _, row int) {
		j.kernels.SwiGLU(j.out.Row(row), j.x2.Row(row), j.x.Row(row))
	})
}

func (d *dev) LayerNorm(out, x, weight, bias device.Tensor, eps float32) {
	d.eachRow(operands{out: matrix(out), x: matrix(x), table: matrix(weight), x2: matrix(bias), eps: eps}, func(j *rowJob, _, row int) {
		j.kernels.LayerNorm(j.out.Row(row), j.x.Row(row), j.table.Data, j.x2.Data, j.eps)
	})
}

//go:build linux && cgo

package ascend

import (
	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func (d *dev) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	if p := &table.(linear)[0]; p.shard != nil {
		d.embedShard(out, p.shard, tokens)
	} else {
		d.stream.Embedding(matrix(out), matrix(p.weight), vector(tokens))
	}
}

func (d *dev) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	var last *int8Projection
	for i, p := range w.(linear) {
		switch {
		case p.int8 != nil:
			d.multiplyInt8(out[i], x, p.int8, last)
			last = p.int8
		case p.weightOnly != nil:
			d.stream.WeightOnlyMatmul(matrix(out[i]), matrix(x), p.weightOnly)
		case p.bias.Storage == nil:
			d.stream.Matmul(matrix(out[i]), matrix(x), matrix(p.weight))
		default:
			d.stream.Addmm(matrix(out[i]), matrix(x), matrix(p.weight), vector(p.bias))
		}
	}
}

func (d *dev) RMSNorm(out, x, weight device.Tensor, eps float32) {
	if x.Stride == 0 {
		d.stream.RMSNorm(matrix(out), d.rstdFor(x), matrix(x), vector(weight), float64(eps))
		return
	}
	heads, rstd := x.Cols/weight.Cols, d.borrow(&d.rstd, plugin.Float32, out.Rows, 1)
	d.stream.RMSNorm(view(out, x.Rows, heads, weight.Cols), view(rstd, x.Rows, heads, 1), view(x, x.Rows, heads, weight.Cols), vector(weight), float64(eps))
}

func (d *dev) AddRMSNorm(out, sum, x, residual, weight device.Tensor, eps float32) {
	d.stream.AddRMSNorm(matrix(out), matrix(sum), d.rstdFor(x), matrix(x), matrix(residual), vector(weight), float64(eps))
}

// rstdFor returns room for an output of the norm operators that nothing reads.
func (d *dev) rstdFor(x device.Tensor) cann.Tensor {
	return matrix(d.borrow(&d.rstd, plugin.Float32, x.Rows, 1))
}

func (d *dev) SwiGLU(out, x device.Tensor) {
	d.stream.SwiGLU(matrix(out), matrix(x))
}

func (d *dev) Gather(out, x, rows device.Tensor) {
	d.stream.IndexSelect(matrix(out), matrix(x), vector(rows))
}

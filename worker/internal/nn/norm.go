package nn

import (
	"math"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// RMSNorm adds a norm of each row.
func (s Scope) RMSNorm(name string, x *Value, eps float32) *Value {
	return s.rmsNorm(name, x, eps, whole(x.cols), 1)
}

// rmsNorm normalises each stretch of a row that is as long as the selected weights.
// filled is the share of such a stretch that is not padding.
func (s Scope) rmsNorm(name string, x *Value, eps float32, cols axis, filled float64) *Value {
	// Padding lowers the mean square by that share. The epsilon and the weights make up for it.
	return s.m.apply(&rmsNorm{layer: s.prefix + name, cols: cols, eps: eps * float32(filled), gain: float32(math.Sqrt(filled))}, x.cols, x)
}

// rmsNorm takes a second input and result, the residual and the sum, once
// [fuseNorms] has given it an addition.
type rmsNorm struct {
	layer     string
	cols      axis
	eps, gain float32

	// bias has rows only if a quantizer gave the norm one.
	weight, bias device.Tensor
}

func (op *rmsNorm) run(s *step, out, in []device.Tensor) {
	y := out[0].Reshape(op.weight.Cols)
	if len(in) == 1 {
		s.dev.RMSNorm(y, in[0].Reshape(op.weight.Cols), op.weight, op.eps)
	} else {
		s.dev.AddRMSNorm(y, out[1], in[0], in[1], op.weight, op.eps)
	}
	if op.bias.Rows > 0 {
		s.w8a8.AddBias(y, op.bias)
	}
}

func (op *rmsNorm) load(l *loader) error {
	layer := l.name(op.layer)
	weight, err := l.floats(layer+".weight", op.cols.total)
	if err != nil {
		return err
	}
	bias, err := l.file.NormBias(layer, op.cols.total)
	if err != nil || l.dev == nil {
		return err
	}
	if weight = cutArray(weight, whole(1), op.cols); op.gain != 1 {
		values := weight.Float32s()
		for i := range values {
			values[i] *= op.gain
		}
		weight = device.NewArray(plugin.Float32, len(values), values)
	}
	if op.weight, err = l.dev.Upload(weight); err == nil && bias.Data != nil {
		op.bias, err = l.dev.Upload(cutArray(bias, whole(1), op.cols))
	}
	return loading(layer, err)
}

package nn

import (
	"cmp"
	"math"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// RMSNorm adds a norm of each row.
func (s Scope) RMSNorm(name string, x *Value, eps float32) *Value {
	return s.m.normalize(x, rmsNorm{layer: s.prefix + name, cols: whole(x.cols), eps: eps})
}

// ZeroCenteredRMSNorm is RMSNorm, except that it multiplies by 1 + weight.
func (s Scope) ZeroCenteredRMSNorm(name string, x *Value, eps float32) *Value {
	return s.m.normalize(x, rmsNorm{layer: s.prefix + name, cols: whole(x.cols), eps: eps, zeroCentered: true})
}

// normalize normalises each stretch of a row that is as long as the selected weights.
func (m *Model) normalize(x *Value, norm rmsNorm) *Value {
	// Padding lowers the mean square. The epsilon and the weights make up for it.
	filled := float64(norm.cols.size()-norm.cols.padding()) / float64(norm.cols.size())
	norm.eps, norm.gain = norm.eps*float32(filled), float32(math.Sqrt(filled))
	return m.apply(&norm, x.cols, x)
}

// rmsNorm takes a second input and result, the residual and the sum, once
// [fuseNorms] has given it an addition.
type rmsNorm struct {
	layer        string
	cols         axis
	eps, gain    float32
	zeroCentered bool

	// bias has rows only if a quantizer gave the norm one.
	weight, bias device.Tensor
}

func (op *rmsNorm) run(s *step, out, in []device.Tensor) {
	y := out[0].Reshape(op.weight.Cols)
	switch {
	case in[0].Stride > 0:
		s.dev.RMSNorm(y, in[0], op.weight, op.eps)
	case len(in) == 1:
		s.dev.RMSNorm(y, in[0].Reshape(op.weight.Cols), op.weight, op.eps)
	default:
		s.dev.AddRMSNorm(y, out[1], in[0], in[1], op.weight, op.eps)
	}
	if op.bias.Rows > 0 {
		s.w8a8.AddBias(y, op.bias)
	}
}

func (op *rmsNorm) load(l *loader) error {
	weight, err := l.vector(op.layer+".weight", op.cols)
	if err != nil {
		return err
	}
	bias, err := l.file.NormBias(l.name(op.layer), op.cols.total)
	if err != nil || l.dev == nil {
		return err
	}
	if op.gain != 1 || op.zeroCentered {
		values := weight.Float32s()
		for i := range values {
			if op.zeroCentered {
				values[i]++
			}
			values[i] *= op.gain
		}
		weight = device.NewArray(plugin.Float32, len(values), values)
	}
	if op.weight, err = l.dev.Upload(weight); err == nil && bias.Data != nil {
		op.bias, err = l.dev.Upload(cutArray(bias, whole(1), op.cols))
	}
	return loading(l.name(op.layer), err)
}

// LayerNorm adds a norm of each row that takes off its mean, and has a bias. It needs
// [device.Activations].
func (s Scope) LayerNorm(name string, x *Value, eps float32) *Value {
	return s.m.apply(&layerNorm{layer: s.prefix + name, cols: whole(x.cols), eps: eps}, x.cols, x)
}

type layerNorm struct {
	layer string
	cols  axis
	eps   float32

	weight, bias device.Tensor
}

func (op *layerNorm) run(s *step, out, in []device.Tensor) {
	s.activations.LayerNorm(out[0], in[0], op.weight, op.bias, op.eps)
}

func (op *layerNorm) load(l *loader) error {
	weight, errWeight := l.vector(op.layer+".weight", op.cols)
	bias, errBias := l.vector(op.layer+".bias", op.cols)
	err := cmp.Or(errWeight, errBias)
	if err != nil || l.dev == nil {
		return err
	}
	if op.weight, err = l.dev.Upload(weight); err == nil {
		op.bias, err = l.dev.Upload(bias)
	}
	return loading(l.name(op.layer), err)
}

package nn

import "github.com/belay-engine/belay/plugin/device"

// Add returns x + y. Before a norm it is part of that operator, and anywhere else
// it needs [device.Elementwise].
func (x *Value) Add(y *Value) *Value {
	x.m.valid("a sum", x.cols == y.cols, "terms of one width")
	return x.m.apply(add{}, x.cols, x, y)
}

// Scale returns factor·x. It needs [device.Elementwise].
func (x *Value) Scale(factor float32) *Value { return x.m.apply(scale{factor}, x.cols, x) }

// SigmoidGate returns x·sigmoid(gate), where gate has x's width or one column. It
// needs [device.Elementwise].
func (x *Value) SigmoidGate(gate *Value) *Value {
	x.m.valid("a gate", gate.cols == x.cols || gate.cols == 1, "one column, or as many as its input")
	return x.m.apply(sigmoidGate{}, x.cols, x, gate)
}

type add struct{}

func (add) run(s *step, out, in []device.Tensor) { s.elementwise.Combine(out[0], in[0], in[1], 1, 1) }

type scale struct{ factor float32 }

func (op scale) run(s *step, out, in []device.Tensor) {
	s.elementwise.Combine(out[0], in[0], device.Tensor{}, op.factor, 0)
}

type sigmoidGate struct{}

func (sigmoidGate) run(s *step, out, in []device.Tensor) {
	s.elementwise.SigmoidGate(out[0], in[0], in[1])
}

type siluGate struct{}

func (siluGate) run(s *step, out, in []device.Tensor) { s.activations.SiLUGate(out[0], in[0], in[1]) }

type sliceColumns struct{ first int }

func (op sliceColumns) run(s *step, out, in []device.Tensor) {
	s.elementwise.SliceColumns(out[0], in[0], op.first)
}

//go:build linux && cgo

package ascend

import (
	"cmp"
	"fmt"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// experts is the device's [device.Experts].
type experts struct {
	device.ExpertsShape
	router       router
	gateUp, down expertStack
}

// moeScratch holds what a mixture of experts works in. A choice is one of a token's
// experts, and all but router and counts have a row for each.
type moeScratch struct {
	router routerScratch
	// rows holds the experts' inputs, and later their outputs. gateUp holds the first
	// matmul's result, and later the second's input if that is quantized.
	rows, gateUp, gated            scratch
	scales, rowOf, foreign, counts scratch
}

var _ device.MoE = (*dev)(nil)

// checkExperts refuses what an operator would.
func checkExperts(shape device.ExpertsShape, quantize bool) error {
	switch {
	case shape.Biased && quantize:
		return plugin.Refuse("the model's experts have biases, which --quantization %s does not take on Ascend; remove the flag", schemeInt8)
	case shape.Count > cann.MaxHeldExperts:
		return plugin.Refuse("a device would hold %d experts of a layer, and Ascend's grouped matmul takes %d at most; "+
			"use --enable-expert-parallel with more devices", shape.Count, cann.MaxHeldExperts)
	case shape.HiddenSize > cann.MaxGroupedWidth:
		return plugin.Refuse("the model's hidden size is %d, and Ascend's grouped matmul takes %d at most"+otherDevice,
			shape.HiddenSize, cann.MaxGroupedWidth)
	case shape.Size > cann.MaxGroupedWidth:
		return plugin.Refuse("an expert's intermediate size on a device is %d, and Ascend's grouped matmul takes %d at most; "+
			"raise --tensor-parallel-size, without --enable-expert-parallel", shape.Size, cann.MaxGroupedWidth)
	}
	return checkRouting(shape.Routing)
}

func (d *dev) NewExperts(spec device.ExpertsSpec) (_ device.Experts, err error) {
	if err := checkExperts(spec.ExpertsShape, d.scheme == schemeInt8); err != nil {
		return nil, err
	}
	e := &experts{ExpertsShape: spec.ExpertsShape}
	if e.router, err = d.newRouter(spec); err != nil {
		return nil, fmt.Errorf("%s: %w", spec.Name, err)
	}
	gateUp, down := stackLoader{dev: d, count: spec.Count}, stackLoader{dev: d, count: spec.Count}
	for i := range spec.Count {
		w, err := spec.Expert(i)
		if err != nil {
			return nil, err
		}
		if err := cmp.Or(gateUp.add(w.Gate, w.Up), down.add(w.Down)); err != nil {
			return nil, fmt.Errorf("%s: %w", spec.Name, err)
		}
	}
	e.gateUp, e.down = gateUp.stack, down.stack
	return e, nil
}

// Experts sorts a copy of each token by expert, multiplies each expert's run of rows,
// and adds up each token's results. The runs' lengths stay on the device and every
// shape follows from x's, so there is no wait, and a graph needs no update.
func (d *dev) Experts(out, x device.Tensor, handle device.Experts) {
	e, s := handle.(*experts), &d.moe
	choices := x.Rows * e.Routing.TopK
	rows := d.borrow(&s.rows, d.dtype, choices, e.HiddenSize)
	gateUp := matrix(d.borrow(&s.gateUp, d.dtype, choices, 2*e.Size))
	gated := matrix(d.borrow(&s.gated, d.dtype, choices, e.Size))
	rowOf := d.borrow(&s.rowOf, plugin.Int32, x.Rows, e.Routing.TopK)
	in := cann.GroupedRows{
		Rows:   matrix(rows),
		Scales: vector(d.borrow(&s.scales, plugin.Float32, choices, 1)),
		Counts: vector(d.borrow(&s.counts, plugin.Int64, e.Count, 1)),
	}
	chosen, weights := d.route(x, &e.router)

	if e.gateUp.bits > 0 {
		in.Rows = d.borrowBytes(&s.rows, cann.Int8, choices, e.HiddenSize)
	}
	d.stream.Permute(in, vector(rowOf), matrix(x), chosen, e.First, e.Routing.Experts)
	d.stream.GroupedMatmul(gateUp, in, e.gateUp.GroupedWeights)
	if e.Clipping == (device.Clipping{}) {
		d.stream.SwiGLU(gated, gateUp)
	} else {
		d.stream.ClippedSwiGLU(gated, gateUp, in.Counts, e.Clipping.Alpha, e.Clipping.Limit)
	}

	in.Rows = gated
	if e.down.bits > 0 {
		in.Rows = d.borrowBytes(&s.gateUp, cann.Int8, choices, e.Size)
		d.stream.DynamicQuant(in.Rows, in.Scales, gated)
	}
	if e.Count < e.Routing.Experts {
		d.dropForeign(rows, rowOf, weights)
	}
	d.stream.GroupedMatmul(matrix(rows), in, e.down.GroupedWeights)
	d.stream.Unpermute(matrix(out), matrix(rows), vector(rowOf), weights)
}

// dropForeign makes the choices of other ranks' experts add exactly zero. They have no
// row, and a weight of zero would not cancel a NaN in another's, so they read the last
// row, which is cleared here. If there is any such choice, the runs end before that
// row and the matmul leaves it alone. The weight of zero lets the kernel skip the read.
func (d *dev) dropForeign(rows, rowOf device.Tensor, weights cann.Tensor) {
	last, foreign := rows.Rows-1, d.borrowBytes(&d.moe.foreign, cann.Bool, rowOf.Rows, rowOf.Cols)
	d.stream.Less(foreign, matrix(rowOf), 0)
	d.stream.MaskedFill(matrix(rowOf), foreign, last)
	d.stream.MaskedFill(weights, foreign, 0)
	d.stream.Clear(matrix(rows.Slice(last, rows.Rows)))
}

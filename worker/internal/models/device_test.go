package models

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// naiveDevice computes each operator by its definition, in float32, and fails
// the test on a call that breaks the operators' contract.
type naiveDevice struct {
	t       testing.TB
	linears []*naiveLinear
	// made counts allocations. The one numbered failAt, from 1, fails.
	made, failAt int
}

var errOutOfMemory = errors.New("out of memory")

type naiveLinear struct {
	widths           []int
	weight, bias     []float32
	split, embedding bool
}

func newTensor(cols int, values []float32) device.Tensor {
	return device.Tensor{Storage: &values, Rows: len(values) / cols, Cols: cols, DType: plugin.Float32}
}

func indexTensor(indices []int32) device.Tensor {
	return device.Tensor{Storage: &indices, Rows: len(indices), Cols: 1, DType: plugin.Int32}
}

func values(t device.Tensor) []float32              { return (*t.Storage.(*[]float32))[t.Offset:][:t.Len()] }
func indices(t device.Tensor) []int32               { return (*t.Storage.(*[]int32))[t.Offset:][:t.Len()] }
func rowOf(t device.Tensor, i int) []float32        { return values(t)[i*t.Cols:][:t.Cols] }
func (*naiveDevice) Sync() error                    { return nil }
func (*naiveDevice) Close() error                   { return nil }
func (*naiveDevice) Memory() (device.Memory, error) { return device.Memory{}, nil }

func (*naiveDevice) Read(t device.Tensor) ([]float32, error) { return values(t), nil }

func (*naiveDevice) Write(t device.Tensor, v []float32) { copy(values(t), v) }

func (d *naiveDevice) allocate() error {
	if d.made++; d.made == d.failAt {
		return errOutOfMemory
	}
	return nil
}

func (d *naiveDevice) NewTensor(rows, cols int) (device.Tensor, error) {
	return newTensor(cols, slices.Repeat([]float32{float32(math.NaN())}, rows*cols)), d.allocate()
}

func (d *naiveDevice) Upload(a device.Array) (device.Tensor, error) {
	return newTensor(a.Cols, a.Float32s()), d.allocate()
}

func (d *naiveDevice) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	w := &naiveLinear{split: spec.Split, embedding: spec.Embedding}
	for _, p := range spec.Parts {
		require.Equal(d.t, spec.Parts[0].Weight.DType, p.Weight.DType, p.Name)
		bias := make([]float32, p.Weight.Rows)
		copy(bias, p.Bias.Float32s())
		w.widths = append(w.widths, p.Weight.Rows)
		w.weight, w.bias = append(w.weight, p.Weight.Float32s()...), append(w.bias, bias...)
	}
	d.linears = append(d.linears, w)
	return w, d.allocate()
}

// check requires an operator's tensors to have equal rows and not to overlap.
func (d *naiveDevice) check(tensors ...device.Tensor) {
	for i, a := range tensors {
		require.Equal(d.t, tensors[0].Rows, a.Rows)
		for _, b := range tensors[:i] {
			require.False(d.t, a.Storage == b.Storage, "operands share a buffer")
		}
	}
}

func (d *naiveDevice) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	w := table.(*naiveLinear)
	require.True(d.t, w.embedding)
	d.Gather(out, newTensor(out.Cols, w.weight), tokens)
}

func (d *naiveDevice) Linear(out []device.Tensor, x device.Tensor, handle device.Linear) {
	d.check(append([]device.Tensor{x}, out...)...)
	w := handle.(*naiveLinear)
	require.Len(d.t, w.weight, len(w.bias)*x.Cols)
	widths := []int{len(w.bias)}
	if w.split {
		widths = w.widths
	}
	require.Len(d.t, out, len(widths))
	first := 0
	for part, y := range out {
		require.Equal(d.t, widths[part], y.Cols)
		for i := range x.Rows {
			multiply(rowOf(y, i), rowOf(x, i), w.weight[first*x.Cols:], w.bias[first:])
		}
		first += y.Cols
	}
}

// multiply is most of these tests' arithmetic, and shares no memory for the race
// detector to watch.
//
//go:norace
func multiply(y, x, weight, bias []float32) {
	for j := range y {
		sum := bias[j]
		for k, w := range weight[j*len(x):][:len(x)] {
			sum += w * x[k]
		}
		y[j] = sum
	}
}

func (d *naiveDevice) RMSNorm(out, x, weight device.Tensor, eps float32) {
	d.check(out, x)
	require.Equal(d.t, x.Cols, weight.Len())
	for i := range x.Rows {
		var squares float32
		for _, v := range rowOf(x, i) {
			squares += v * v
		}
		rms := float32(math.Sqrt(float64(squares/float32(x.Cols) + eps)))
		y, in := rowOf(out, i), rowOf(x, i)
		for j, w := range values(weight) {
			y[j] = in[j] / rms * w
		}
	}
}

func (d *naiveDevice) AddRMSNorm(out, sum, x, residual, weight device.Tensor, eps float32) {
	d.check(out, sum, x, residual)
	s, r := values(sum), values(residual)
	for i, v := range values(x) {
		s[i] = v + r[i]
	}
	d.RMSNorm(out, sum, weight, eps)
}

func (d *naiveDevice) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	d.check(qOut, kOut, q, k, positions)
	half := table.Cols / 2
	rotate := func(y, x, angles []float32) {
		for head := 0; head < len(x); head += table.Cols {
			for j, cos := range angles[:half] {
				a, b, sin := x[head+j], x[head+half+j], angles[half+j]
				y[head+j], y[head+half+j] = a*cos-b*sin, b*cos+a*sin
			}
		}
	}
	for i, pos := range indices(positions) {
		rotate(rowOf(qOut, i), rowOf(q, i), rowOf(table, int(pos)))
		rotate(rowOf(kOut, i), rowOf(k, i), rowOf(table, int(pos)))
	}
}

func (d *naiveDevice) SwiGLU(out, x device.Tensor) {
	d.check(out, x)
	for i := range x.Rows {
		y, in := rowOf(out, i), rowOf(x, i)
		for j, gate := range in[:len(y)] {
			y[j] = gate / (1 + float32(math.Exp(float64(-gate)))) * in[len(y)+j]
		}
	}
}

func (d *naiveDevice) Gather(out, x, rows device.Tensor) {
	d.check(out, rows)
	require.False(d.t, out.Storage == x.Storage, "operands share a buffer")
	for i, row := range indices(rows) {
		copy(rowOf(out, i), rowOf(x, int(row)))
	}
}

// referenceBackend runs [attention.Reference], which is each layer's cache.
type referenceBackend struct {
	attention.Backend
	dev *naiveDevice
}

func (b referenceBackend) Forward(out, q, k, v device.Tensor, cache attention.Cache, step attention.Metadata) {
	b.dev.check(out, q, k, v)
	cache.(*attention.Reference).Forward(values(out), values(q), values(k), values(v), step.(*attention.CommonMetadata))
}

// idleDevice loads a model and computes nothing.
type idleDevice struct{ *naiveDevice }

func (idleDevice) Embed(device.Tensor, device.Linear, device.Tensor)    {}
func (idleDevice) Linear([]device.Tensor, device.Tensor, device.Linear) {}
func (idleDevice) RMSNorm(_, _, _ device.Tensor, _ float32)             {}
func (idleDevice) AddRMSNorm(_, _, _, _, _ device.Tensor, _ float32)    {}
func (idleDevice) RoPE(_, _, _, _, _, _ device.Tensor)                  {}
func (idleDevice) SwiGLU(_, _ device.Tensor)                            {}
func (idleDevice) Gather(_, _, _ device.Tensor)                         {}

type idleBackend struct{ attention.Backend }

func (idleBackend) Forward(_, _, _, _ device.Tensor, _ attention.Cache, _ attention.Metadata) {}

//go:build linux && cgo

package ascend

import (
	"cmp"
	"iter"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/devicetest"
)

// checkDevice runs the checks that suit any device, then CANN's own, and then the
// former again in graphs.
func checkDevice(d *dev) iter.Seq[devicetest.Result] {
	return func(yield func(devicetest.Result) bool) {
		for r := range devicetest.Check(d.testTarget()) {
			if !yield(r) {
				return
			}
		}
		for _, c := range slices.Concat(checks(), attentionChecks(d.dtype), latentChecks(d.lib), deltaChecks(d.dtype)) {
			if !yield(c.run(d)) {
				return
			}
		}
		target, captured := d.testTarget(), false
		target.Enqueue = func(operators func()) { captured = true; enqueueAsGraph(d, operators) }
		target.Capture = func(operators func()) func() { captured = true; return captureGraph(d, operators) }
		for r := range devicetest.Check(target) {
			if r.Name += ", in a graph"; (captured || !r.Passed()) && !yield(r) {
				return
			}
			captured = false
		}
	}
}

func (d *dev) testTarget() devicetest.Target {
	return devicetest.Target{
		Device: d, DType: d.dtype,
		Indices:   func(values []int32) (device.Tensor, error) { return stageIndices[int32](d, plugin.Int32, values) },
		Positions: func(values []int32) (device.Tensor, error) { return stageIndices[int64](d, plugin.Int64, values) },
	}
}

func stageIndices[T int32 | int64](d *dev, dtype plugin.DType, values []int32) (device.Tensor, error) {
	var m mirror[T]
	if err := m.reserve(d, dtype, len(values)); err != nil {
		return device.Tensor{}, err
	}
	for i, v := range values {
		m.host[i] = T(v)
	}
	return m.send(len(values)), nil
}

// An enqueuer is a way to run a check's operators: as they come, or in a graph.
type enqueuer func(d *dev, operators func())

func enqueueEagerly(_ *dev, operators func()) { operators() }

func enqueueAsGraph(d *dev, operators func()) { captureGraph(d, operators)() }

// captureGraph computes nothing eagerly, so that only a replay can give the results.
func captureGraph(d *dev, operators func()) (replay func()) {
	d.stream.Measure(operators)
	graph := d.stream.Capture(operators)
	return func() { d.stream.Replay(graph) }
}

// checks lists the calls of CANN that no operator of package device makes.
func checks() []check {
	return []check{
		{"ScatterNdUpdate", 0, checkScatter},
		{"BatchMatMul", 2, checkBatchMatmul},
		{"QuantMatmulV5, for weights not in NZ", 2, checkPlainInt8},
	}
}

const checkRows, checkCols = 5, 256

func rowsOf(values []float32, cols int, rows ...int) (out []float32) {
	for _, row := range rows {
		out = append(out, values[row*cols:(row+1)*cols]...)
	}
	return out
}

func checkScatter(t *trial) {
	old, updates := t.random(4*checkCols), t.random(2*checkCols)
	target := t.upload(checkCols, old)
	rows, err := stageIndices[int32](t.dev, plugin.Int32, []int32{3, 1})
	t.note(err)
	t.dev.stream.Scatter(matrix(target), matrix(rows), matrix(t.upload(checkCols, updates)))
	t.compare(rowsOf(slices.Concat(old, updates), checkCols, 0, 5, 2, 4), t.read(target))
}

// checkPlainInt8 multiplies a matrix of small integers by its own transpose.
func checkPlainInt8(t *trial) {
	const rows = 16
	data, want := make([]byte, rows*checkCols), make([]float32, rows*rows)
	for i := range data {
		data[i] = byte(t.rng.IntN(7) - 3)
	}
	for i := range want {
		for k := range checkCols {
			want[i] += float32(int8(data[i/rows*checkCols+k])*int8(data[i%rows*checkCols+k])) / 4
		}
	}
	bytes, errBytes := t.dev.uploadBytes(plugin.Int32, 1, data)
	halves, errHalves := uploadVector(t.dev, plugin.Float32, slices.Repeat([]float32{0.5}, rows))
	t.note(cmp.Or(errBytes, errHalves))
	x, out := cann.NewTensor(address(bytes), cann.Int8, rows, checkCols), t.empty(rows, rows)
	t.dev.stream.QuantMatmul(matrix(out), x, x, halves, halves, cann.Tensor{})
	t.compare(want, t.read(out))
}

// checkBatchMatmul has square matrices, so that either factor can be transposed.
func checkBatchMatmul(t *trial) {
	const batch, side = 3, 48
	a, b := t.random(batch*side*side), t.random(batch*side*side)
	at := func(values []float32, transposed bool, m, row, col int) float32 {
		if transposed {
			row, col = col, row
		}
		return values[(m*side+row)*side+col]
	}
	stack := func(x device.Tensor) cann.Tensor { return view(x, batch, side, side) }
	for _, transpose := range []cann.Transpose{{}, {A: true}, {B: true}} {
		out, want := t.empty(batch*side, side), make([]float32, len(a))
		for i := range want {
			m, row, col := i/(side*side), i/side%side, i%side
			for k := range side {
				want[i] += at(a, transpose.A, m, row, k) * at(b, transpose.B, m, k, col)
			}
		}
		t.dev.stream.BatchMatmul(stack(out), stack(t.upload(side, a)), stack(t.upload(side, b)), transpose)
		t.compare(want, t.read(out))
	}
}

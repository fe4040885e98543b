package devicetest

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// trial is one run of a check. After an error it enqueues and reads nothing, as a
// tensor may have no memory.
type trial struct {
	Target
	rng    *rand.Rand
	result Result
	// fallback is set if the check's operator runs there.
	fallback *portable.Fallback
}

// ok keeps the first error, and reports whether there has been none.
func (t *trial) ok(err error) bool {
	t.result.Err = cmp.Or(t.result.Err, err)
	return t.result.Err == nil
}

// normal returns values with that standard deviation, which the device's type holds exactly.
func (t *trial) normal(n int, deviation float64) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(deviation * t.rng.NormFloat64())
	}
	return device.NewArray(t.DType, n, values).Float32s()
}

func (t *trial) random(n int) []float32 { return t.normal(n, 1) }

// weights returns a matrix that keeps the size of its input.
func (t *trial) weights(outputs, inputs int) []float32 {
	return t.normal(outputs*inputs, 1/math.Sqrt(float64(inputs)))
}

// array is in float32, so that a 16-bit device must convert it.
func array(cols int, values []float32) device.Array {
	return device.NewArray(plugin.Float32, cols, values)
}

// upload returns a view at an offset, as empty does, because the worker's tensors are views.
func (t *trial) upload(cols int, values []float32) device.Tensor {
	tensor, err := t.Device.Upload(array(cols, slices.Concat(make([]float32, cols), values)))
	t.ok(err)
	return tensor.Slice(1, tensor.Rows)
}

// whole uploads a weight or a table, which is never a view.
func (t *trial) whole(cols int, values []float32) device.Tensor {
	tensor, err := t.Device.Upload(array(cols, values))
	t.ok(err)
	return tensor
}

func (t *trial) empty(rows, cols int) device.Tensor {
	tensor, err := t.Device.NewTensor(1+rows, cols)
	t.ok(err)
	return tensor.Slice(1, 1+rows)
}

func (t *trial) indices(stage func([]int32) (device.Tensor, error), values ...int32) device.Tensor {
	tensor, err := stage(values)
	t.ok(err)
	return tensor
}

func (t *trial) linear(spec device.LinearSpec) device.Linear {
	l, err := t.Device.NewLinear(spec)
	t.ok(err)
	return l
}

// eagerly makes calls that no graph may hold.
func (t *trial) eagerly(calls func()) {
	if t.result.Err != nil {
		return
	}
	if calls(); t.fallback != nil {
		t.ok(t.fallback.Err())
	}
}

func (t *trial) enqueue(operators func()) {
	// The fallback waits for the device, which a graph cannot.
	if t.Enqueue == nil || t.fallback != nil {
		t.eagerly(operators)
	} else if t.result.Err == nil {
		t.Enqueue(operators)
	}
}

// capture returns a function that runs the operators, from one graph if the target has graphs.
func (t *trial) capture(operators func()) (replay func()) {
	if t.Capture == nil || t.fallback != nil || t.result.Err != nil {
		return func() { t.enqueue(operators) }
	}
	graph := t.Capture(operators)
	return func() { t.eagerly(graph) }
}

// read returns a tensor's elements, until the device's next call, or nil after an error.
func (t *trial) read(tensor device.Tensor) []float32 {
	if t.result.Err == nil {
		if got, err := t.Device.Read(tensor); t.ok(err) {
			return got
		}
	}
	return nil
}

// expect reads a tensor, and compares it.
func (t *trial) expect(want []float32, tensor device.Tensor) { t.compare(want, t.read(tensor)) }

// compare raises the result's distance to that of got.
func (t *trial) compare(want, got []float32) {
	if len(got) != len(want) {
		t.ok(fmt.Errorf("%d values came back in place of %d", len(got), len(want)))
		return
	}
	for i, w := range want {
		distance := math.Abs(float64(w-got[i])) / max(1, math.Abs(float64(w)))
		if math.IsNaN(distance) {
			distance = math.Inf(1)
		}
		t.result.Distance = max(t.result.Distance, distance)
	}
}

// Package plain is a correct device in plain Go, which tests embed and give a fault.
// It has the required operators, [device.Writer] and [device.W8A8]. Every tensor
// holds float32s, indices included.
package plain

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Device has no state. Its operators finish before they return.
type Device struct{}

// Tensor returns data in rows of cols, without copying it.
func Tensor(cols int, data ...float32) device.Tensor {
	return device.Tensor{Storage: data, Rows: len(data) / cols, Cols: cols, DType: plugin.Float32}
}

// Indices returns an index tensor.
func Indices(ids []int32) device.Tensor {
	data := make([]float32, len(ids))
	for i, id := range ids {
		data[i] = float32(id)
	}
	return Tensor(1, data...)
}

// Values returns the elements of t, without copying them.
func Values(t device.Tensor) []float32 { return t.Storage.([]float32)[t.Offset:][:t.Len()] }

// Row returns row i of t, without copying it.
func Row(t device.Tensor, i int) []float32 { return Values(t.Slice(i, i+1)) }

// Sync implements [device.Device].
func (Device) Sync() error { return nil }

// Read implements [device.Device].
func (Device) Read(t device.Tensor) ([]float32, error) { return Values(t), nil }

// Write implements [device.Writer].
func (Device) Write(t device.Tensor, values []float32) { copy(Values(t), values) }

// Close implements [device.Device].
func (Device) Close() error { return nil }

// Memory implements [device.Allocator].
func (Device) Memory() (device.Memory, error) {
	return device.Memory{Total: 1 << 30, FreeAtOpen: 1 << 30}, nil
}

// NewTensor fills the tensor with NaN, so that a read of undefined contents shows.
func (Device) NewTensor(rows, cols int) (device.Tensor, error) {
	return Tensor(cols, slices.Repeat([]float32{float32(math.NaN())}, rows*cols)...), nil
}

// Upload implements [device.Allocator].
func (Device) Upload(a device.Array) (device.Tensor, error) {
	return Tensor(a.Cols, a.Float32s()...), nil
}

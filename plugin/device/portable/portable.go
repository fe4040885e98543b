// Package portable holds each optional operator of package device in plain Go. It
// is their definition, and the fallback for a device that lacks one. Every sum has
// a fixed order, so a token's result does not depend on the rest of its batch.
package portable

import (
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// Device is what the fallback needs of a device.
type Device interface {
	device.Device
	device.Writer
}

// Fallback gives a [Device] the optional operators. Each reads its inputs from the
// device, computes in the process's own memory, and writes the result back. The
// experts' matmuls stay on the device.
type Fallback struct {
	dev Device
	err error
	// These hold copies of operands, and grow to the largest step.
	x, y, out []float32
	// staging holds the experts' tensors by shape, so that layers share them.
	staging map[stagingShape]*staging
	// slots holds each token's LoRA slot.
	slots []int32
}

var (
	_ device.Elementwise = (*Fallback)(nil)
	_ device.Activations = (*Fallback)(nil)
	_ device.Encoder     = (*Fallback)(nil)
	_ device.LoRA        = (*Fallback)(nil)
	_ device.MoE         = (*Fallback)(nil)
)

// New returns the fallback for dev. Only dev's goroutine may use it.
func New(dev Device) *Fallback { return &Fallback{dev: dev, staging: map[stagingShape]*staging{}} }

// Err returns the first error since the last call of Err. The fallback waits for
// the device, and so receives errors that the caller's own Sync or Read would have.
func (f *Fallback) Err() error {
	err := f.err
	f.err = nil
	return err
}

// read copies t into buffer, as the device's next Read may overwrite its result.
// After an error the contents are undefined.
func (f *Fallback) read(buffer *[]float32, t device.Tensor) []float32 {
	values := resize(buffer, t.Len())
	if f.err == nil {
		var onDevice []float32
		onDevice, f.err = f.dev.Read(t)
		copy(values, onDevice)
	}
	return values
}

// resize gives a buffer n elements, of undefined contents.
func resize[T any](buffer *[]T, n int) []T {
	*buffer = slices.Grow((*buffer)[:0], n)[:n]
	return *buffer
}

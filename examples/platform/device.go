package main

import (
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// dev is the [device.Device]. A tensor's Storage is a []float32, or for an index
// tensor a []int32, where a real device would keep an address.
type dev struct{ used int64 }

func values(t device.Tensor) []float32 { return t.Storage.([]float32)[t.Offset:][:t.Len()] }
func indices(t device.Tensor) []int32  { return t.Storage.([]int32)[t.Offset:][:t.Len()] }

func row(t device.Tensor, i int) []float32 { return values(t.Slice(i, i+1)) }

// reserve accounts for n float32s, so that the worker can size the KV pool.
func (d *dev) reserve(n int) error {
	bytes := 4 * int64(n)
	if d.used+bytes > memoryBytes {
		return fmt.Errorf("out of memory: %d bytes are needed, and %d are free", bytes, memoryBytes-d.used)
	}
	d.used += bytes
	return nil
}

func (d *dev) NewTensor(rows, cols int) (device.Tensor, error) {
	if err := d.reserve(rows * cols); err != nil {
		return device.Tensor{}, err
	}
	return device.Tensor{Storage: make([]float32, rows*cols), Rows: rows, Cols: cols, DType: plugin.Float32}, nil
}

func (d *dev) Upload(a device.Array) (device.Tensor, error) {
	t, err := d.NewTensor(a.Rows, a.Cols)
	if err == nil {
		device.Decode(values(t), a.DType, a.Data)
	}
	return t, err
}

// linear is the parts of a layer, one above the other. Its layout is the device's
// own choice.
type linear struct{ weight, bias []float32 }

func (d *dev) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	var l linear
	for _, part := range spec.Parts {
		if err := d.reserve(part.Weight.Rows * (part.Weight.Cols + 1)); err != nil {
			return nil, err
		}
		bias := make([]float32, part.Weight.Rows)
		if part.Bias.Data != nil {
			bias = part.Bias.Float32s()
		}
		l = linear{slices.Concat(l.weight, part.Weight.Float32s()), slices.Concat(l.bias, bias)}
	}
	return l, nil
}

func (d *dev) Memory() (device.Memory, error) {
	return device.Memory{Total: memoryBytes, FreeAtOpen: memoryBytes, Used: d.used, DefaultKV: 64 << 20}, nil
}

// Sync has nothing to wait for, since these operators finish before they return.
func (*dev) Sync() error { return nil }

func (*dev) Read(t device.Tensor) ([]float32, error) { return values(t), nil }

// Write makes the device a [device.Writer]. That is all it takes to run the models
// with optional operators, such as mixtures of experts.
func (*dev) Write(t device.Tensor, data []float32) { copy(values(t), data) }

func (*dev) Close() error { return nil }

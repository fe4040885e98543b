//go:build linux && cgo

package ascend

import (
	"cmp"
	"runtime"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// dev is one NPU with one stream. The Storage of its tensors is a [cann.Addr].
type dev struct {
	lib    *cann.Library
	stream *cann.Stream
	dtype  plugin.DType

	arena             arena
	total, freeAtOpen int64
	workspace, rstd   scratch

	reader   reader
	selector selector

	// undo holds the steps that Close takes, last first.
	undo []func() error
}

var _ device.Profiler = (*dev)(nil)

// openDevice takes the device for the calling goroutine, which stays locked to
// its thread until Close.
func openDevice(lib *cann.Library, dtype plugin.DType) (*dev, error) {
	d := &dev{lib: lib, dtype: dtype, arena: arena{lib: lib}}
	d.workspace.arena, d.rstd.arena, d.selector.scaled.arena = &d.arena, &d.arena, &d.arena
	if err := d.open(); err != nil {
		return nil, cmp.Or(err, d.Close())
	}
	return d, nil
}

func (d *dev) open() (err error) {
	runtime.LockOSThread()
	d.undo = append(d.undo, func() error { runtime.UnlockOSThread(); return nil })
	if err := d.lib.Init(); err != nil {
		return err
	}
	d.undo = append(d.undo, d.lib.Finalize)
	if err := d.lib.SetDevice(deviceID); err != nil {
		return err
	}
	d.undo = append(d.undo, func() error { return d.lib.ResetDevice(deviceID) }, d.arena.free)
	if d.stream, err = d.lib.NewStream(d.workspace.reserve); err != nil {
		return err
	}
	d.undo = append(d.undo, d.stream.Destroy, d.stream.Synchronize)
	d.freeAtOpen, d.total, err = d.lib.MemInfo()
	return err
}

// Close takes every step even if one fails, and returns the first error.
func (d *dev) Close() (err error) {
	for _, step := range slices.Backward(d.undo) {
		err = cmp.Or(err, step())
	}
	d.undo = nil
	return err
}

func (d *dev) Memory() (device.Memory, error) {
	return device.Memory{Total: d.total, FreeAtOpen: d.freeAtOpen, Used: d.arena.used}, nil
}

func (d *dev) Profile(run func() error) (err error) {
	d.stream.Measure(func() { err = run() })
	return cmp.Or(err, d.Sync())
}

func (d *dev) Sync() error { return d.stream.Synchronize() }

func (d *dev) NewTensor(rows, cols int) (device.Tensor, error) {
	return d.newTensor(d.dtype, rows, cols)
}

func (d *dev) newTensor(dtype plugin.DType, rows, cols int) (device.Tensor, error) {
	b, err := d.arena.alloc(rows * cols * dtype.Size())
	return device.Tensor{Storage: b.Addr, Rows: rows, Cols: cols, DType: dtype}, err
}

func address(t device.Tensor) cann.Addr {
	return t.Storage.(cann.Addr) + cann.Addr(t.Offset*t.DType.Size())
}

// view describes t's elements to CANN in the given shape.
func view(t device.Tensor, dims ...int) cann.Tensor {
	var dtype cann.DType
	switch t.DType {
	case plugin.BFloat16:
		dtype = cann.BFloat16
	case plugin.Float16:
		dtype = cann.Float16
	case plugin.Float32:
		dtype = cann.Float32
	case plugin.Int32:
		dtype = cann.Int32
	case plugin.Int64:
		dtype = cann.Int64
	}
	return cann.NewTensor(address(t), dtype, dims...)
}

func matrix(t device.Tensor) cann.Tensor { return view(t, t.Rows, t.Cols) }

func vector(t device.Tensor) cann.Tensor { return view(t, t.Len()) }

//go:build linux && cgo

package ascend

import (
	"cmp"
	"unsafe"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// adapter copies a step's arrays through pinned memory to device buffers whose
// addresses never change.
type adapter struct {
	backend                             *backend
	tokens, slots, logitsIndices, table input[int32]
	// The RoPE operator takes no other type.
	positions input[int64]
}

func newAdapter(d *dev, b attention.Backend, shape worker.BatchShape) (worker.BatchAdapter, error) {
	a := &adapter{backend: b.(*backend)}
	if err := cmp.Or(
		a.tokens.alloc(d, plugin.Int32, shape.MaxNumBatchedTokens),
		a.positions.alloc(d, plugin.Int64, shape.MaxNumBatchedTokens),
		a.slots.alloc(d, plugin.Int32, shape.MaxNumBatchedTokens),
		a.logitsIndices.alloc(d, plugin.Int32, shape.MaxLogitsRows),
		a.table.alloc(d, plugin.Int32, shape.MaxNumSeqs*shape.BlockTableStride),
	); err != nil {
		return nil, err
	}
	return a, nil
}

func (a *adapter) Stage(in *worker.Inputs) worker.Staged {
	step := &in.Attention
	step.Device = attention.DeviceMetadata{SlotMapping: a.stageSlots(step), BlockTable: a.stageTable(step)}
	for i, position := range step.Positions {
		a.positions.host[i] = int64(position)
	}
	return worker.Staged{
		Tokens:        a.tokens.send(copy(a.tokens.host, in.Tokens)),
		Positions:     a.positions.send(len(step.Positions)),
		LogitsIndices: a.logitsIndices.send(copy(a.logitsIndices.host, in.LogitsIndices)),
	}
}

// stageSlots sends padding to the spare block: the scatter operator cannot skip a row.
func (a *adapter) stageSlots(step *attention.CommonMetadata) device.Tensor {
	padding := 0
	for i, slot := range step.SlotMapping {
		if slot == attention.PaddingSlot {
			slot = int32(a.backend.spareBlock*blockSize + padding%blockSize)
			padding++
		}
		a.slots.host[i] = slot
	}
	return a.slots.send(len(step.SlotMapping))
}

// stageTable packs the table to the width that the longest request needs.
func (a *adapter) stageTable(step *attention.CommonMetadata) device.Tensor {
	width := max(1, ceilDiv(step.MaxSeqLen, blockSize))
	for i := range step.NumReqs {
		row := a.table.host[i*width : (i+1)*width]
		copy(row, step.Blocks(i))
		if i >= step.NumActualReqs {
			row[0] = int32(a.backend.spareBlock)
		}
	}
	return a.table.send(step.NumReqs * width).Reshape(width)
}

// input is an array in pinned memory with its copy on the device.
type input[T int32 | int64] struct {
	stream *cann.Stream
	pinned cann.Pinned
	// host is pinned, by element.
	host   []T
	device device.Tensor
}

func (in *input[T]) alloc(d *dev, dtype plugin.DType, length int) (err error) {
	if in.pinned, err = d.arena.allocPinned(length * dtype.Size()); err != nil {
		return err
	}
	in.stream, in.host = d.stream, unsafe.Slice((*T)(unsafe.Pointer(&in.pinned[0])), length)
	in.device, err = d.newTensor(dtype, length, 1)
	return err
}

// send enqueues a copy of the first n elements, and returns them on the device.
func (in *input[T]) send(n int) device.Tensor {
	in.stream.Upload(address(in.device), in.pinned[:n*in.device.DType.Size()])
	return in.device.Slice(0, n)
}

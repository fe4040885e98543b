//go:build linux && cgo

package ascend

import (
	"cmp"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// adapter copies a step's arrays through pinned memory to device buffers whose
// addresses never change.
type adapter struct {
	backend                             *backend
	tokens, slots, logitsIndices, table mirror[int32]
	// The RoPE operator takes no other type.
	positions mirror[int64]
}

func newAdapter(d *dev, b attention.Backend, shape worker.BatchShape) (worker.BatchAdapter, error) {
	a := &adapter{backend: b.(*backend)}
	if err := cmp.Or(
		a.tokens.reserve(d, plugin.Int32, shape.MaxNumBatchedTokens),
		a.positions.reserve(d, plugin.Int64, shape.MaxNumBatchedTokens),
		a.slots.reserve(d, plugin.Int32, shape.MaxNumBatchedTokens),
		a.logitsIndices.reserve(d, plugin.Int32, shape.MaxLogitsRows),
		a.table.reserve(d, plugin.Int32, shape.MaxNumSeqs*shape.BlockTableStride),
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
			slot = int32(a.backend.numBlocks*blockSize + padding%blockSize)
			padding++
		}
		a.slots.host[i] = slot
	}
	return a.slots.send(len(step.SlotMapping))
}

// stageTable packs the table to the width that the longest request needs, unless
// the step may be a graph's, whose shapes are fixed.
func (a *adapter) stageTable(step *attention.CommonMetadata) device.Tensor {
	width := max(1, ceilDiv(step.MaxSeqLen, blockSize))
	if a.backend.graphSizes != nil && step.State == attention.DecodeOnly {
		width = step.BlockTableStride
	}
	for i := range step.NumReqs {
		row := a.table.host[i*width : (i+1)*width]
		copy(row, step.Blocks(i))
		if i >= step.NumActualReqs {
			row[0] = int32(a.backend.numBlocks)
		}
	}
	return a.table.send(step.NumReqs * width).Reshape(width)
}

//go:build linux && cgo

package ascend

import (
	"cmp"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// maxSpareBlocks is enough for the gaps between the default graph sizes.
const maxSpareBlocks = 15

// pool is the blocks of a cache group that has a row for each token. It stages a step's
// slots and block table in device buffers whose addresses never change.
type pool struct {
	dev *dev
	// countsSharedBlocks says that an operator refuses a step whose requests read
	// more blocks than the cache has, counting a shared one for each request.
	countsSharedBlocks bool
	// spareBlocks follow the numBlocks of the host's pool. Padding writes to
	// them, and reads only the first; see hasRoom too.
	numBlocks, spareBlocks int
	// slotsRepeat says that the step staged last has more padding than they have slots.
	slotsRepeat bool
	// window, unless it is 0, is the most tokens that a token attends to. The operators
	// are not shown the blocks before it, so their time does not grow with the context.
	window       int
	slots, table mirror[int32]
}

func newPool(d *dev, countsSharedBlocks bool) pool {
	p := pool{dev: d, countsSharedBlocks: countsSharedBlocks, spareBlocks: 1}
	if countsSharedBlocks {
		p.spareBlocks = min(max(1, mostPadding(d.graphSizes)), maxSpareBlocks)
	}
	return p
}

// reserve makes room to stage steps within these bounds. stride is the width of the block table.
func (p *pool) reserve(tokens, requests, stride int) error {
	return cmp.Or(p.slots.reserve(p.dev, plugin.Int32, tokens), p.table.reserve(p.dev, plugin.Int32, requests*stride))
}

// layout describes a cache of one allocation a layer, with so many elements for each token.
func (p *pool) layout(elements int) attention.Layout {
	return attention.Layout{
		PageBytes:          int64(blockSize * elements * p.dev.dtype.Size()),
		SpareBlocks:        p.spareBlocks,
		RoundingBytes:      hugePage,
		CountsSharedBlocks: p.countsSharedBlocks,
	}
}

// newCache returns one layer's tensors, of the given widths and with a row per slot.
func (p *pool) newCache(numBlocks int, widths ...int) ([]device.Tensor, error) {
	p.numBlocks = numBlocks
	slots, elements := (numBlocks+p.spareBlocks)*blockSize, 0
	for _, width := range widths {
		elements += width
	}
	// An operator that writes two of the tensors needs CANN's padding between them.
	const gap = 256
	// A kernel may read a block past a request's end, and a weight of zero does
	// not cancel a NaN that was left there.
	all, err := p.dev.newZeros(slots*elements+(len(widths)-1)*gap, 1)
	if err != nil {
		return nil, err
	}
	var parts []device.Tensor
	start := 0
	for _, width := range widths {
		parts = append(parts, all.Slice(start, start+slots*width).Reshape(width))
		start += slots*width + gap
	}
	return parts, nil
}

// maxBatch is the pool's size, as each request writes to a block of its own. A padding
// request must lie within one block.
func (p *pool) maxBatch(width int) int {
	if width > blockSize {
		return 0
	}
	return p.numBlocks
}

// hasRoom allows for padding requests sharing one spare block, which the operator may
// count for each. It also takes no request with more queries than keys.
func (p *pool) hasRoom(step *attention.CommonMetadata, shape graphShape) bool {
	blocks := shape.requests - step.NumActualReqs
	for i := range step.NumActualReqs {
		if p.length(step, i) < shape.width {
			return false
		}
		blocks += p.blocksRead(step, i)
	}
	return !p.countsSharedBlocks || blocks <= p.numBlocks+p.spareBlocks
}

// firstBlock returns how many blocks lie before the window of request i's first token.
func (p *pool) firstBlock(step *attention.CommonMetadata, i int) int {
	if p.window == 0 {
		return 0
	}
	computed := int(step.SeqLens[i]-step.QueryStartLoc[i+1]) + step.FirstToken(i)
	return max(0, computed+1-p.window) / blockSize
}

// length returns request i's length from its first block on. A padding request reads a
// slot of the spare block for each of its tokens.
func (p *pool) length(step *attention.CommonMetadata, i int) int {
	return max(1, step.Width, int(step.SeqLens[i])-p.firstBlock(step, i)*blockSize)
}

func (p *pool) blocksRead(step *attention.CommonMetadata, i int) int {
	return ceilDiv(p.length(step, i), blockSize)
}

// longest bounds length, for a request of so many tokens in all and in the step.
func (p *pool) longest(tokens, scheduled int) int {
	if p.window == 0 {
		return tokens
	}
	return min(tokens, blockSize-1+p.window-1+scheduled)
}

// stage enqueues copies of a step's slots and block table.
func (p *pool) stage(step *attention.CommonMetadata) attention.DeviceMetadata {
	return attention.DeviceMetadata{SlotMapping: p.stageSlots(step), BlockTable: p.stageTable(step)}
}

// stageSlots sends padding to the spare blocks: the scatter operators cannot skip a row.
func (p *pool) stageSlots(step *attention.CommonMetadata) device.Tensor {
	padding := 0
	for i, slot := range step.SlotMapping {
		if slot == attention.PaddingSlot {
			slot = int32(p.numBlocks*blockSize + padding%(p.spareBlocks*blockSize))
			padding++
		}
		p.slots.host[i] = slot
	}
	p.slotsRepeat = padding > p.spareBlocks*blockSize
	return p.slots.send(len(step.SlotMapping))
}

// stageTable packs the table to the width that the longest request needs, unless
// the step may be a graph's, whose shapes are fixed.
func (p *pool) stageTable(step *attention.CommonMetadata) device.Tensor {
	width := 1
	for i := range step.NumActualReqs {
		width = max(width, p.blocksRead(step, i))
	}
	if p.dev.mayReplay(step) {
		width = ceilDiv(p.longest(step.BlockTableStride*blockSize, max(1, step.Width)), blockSize)
	}
	for i := range step.NumReqs {
		row := p.table.host[i*width : (i+1)*width]
		clear(row[copy(row, step.Blocks(i)[p.firstBlock(step, i):]):])
		if i >= step.NumActualReqs {
			row[0] = int32(p.numBlocks)
		}
	}
	return p.table.send(step.NumReqs * width).Reshape(width)
}

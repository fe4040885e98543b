// Package batch holds the requests that a worker is running, from step to step,
// so that a step costs only what changed. It trusts its arguments: the model
// runner checks a whole step before it changes anything here.
package batch

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// Shape bounds a batch.
type Shape struct {
	MaxNumSeqs, MaxNumBatchedTokens, MaxModelLen int
	// BlockSize is the host's, and a multiple of KernelBlockSize.
	BlockSize, KernelBlockSize int
}

// BlocksFor returns how many of the host's blocks hold numTokens tokens.
func (s Shape) BlocksFor(numTokens int) int { return (numTokens + s.BlockSize - 1) / s.BlockSize }

// Stride returns the width of the block table, in kernel blocks.
func (s Shape) Stride() int { return s.BlocksFor(s.MaxModelLen) * (s.BlockSize / s.KernelBlockSize) }

// InputBatch gives each scheduled request a row. A row is a pointer and a row of
// the block table, so no setting of one request can stay behind for the next.
type InputBatch struct {
	rows  []*Request // nil in a hole
	index map[plugin.RequestID]int
	table *BlockTable
}

// New returns an empty batch.
func New(s Shape) *InputBatch {
	return &InputBatch{
		rows:  make([]*Request, 0, s.MaxNumSeqs),
		index: make(map[plugin.RequestID]int, s.MaxNumSeqs),
		table: newBlockTable(s),
	}
}

// Rows returns the requests by row. Until [InputBatch.Condense], a removed
// request leaves a nil.
func (b *InputBatch) Rows() []*Request { return b.rows }

// Row returns the row of a request, if it is in the batch.
func (b *InputBatch) Row(id plugin.RequestID) (int, bool) {
	row, ok := b.index[id]
	return row, ok
}

// Table returns the block table.
func (b *InputBatch) Table() *BlockTable { return b.table }

// Add puts a request that is not in the batch in the lowest hole, or else in a
// new row. The batch must have room.
func (b *InputBatch) Add(r *Request) {
	row := len(b.rows)
	if len(b.index) < len(b.rows) {
		row = slices.Index(b.rows, nil)
	} else {
		b.rows = b.rows[:row+1]
	}
	b.rows[row], b.index[r.ID] = r, row
	b.table.append(row, r.Blocks)
}

// Remove leaves a hole where a request was. It ignores an unknown id.
func (b *InputBatch) Remove(id plugin.RequestID) {
	if row, ok := b.index[id]; ok {
		delete(b.index, id)
		b.rows[row] = nil
		b.table.clear(row)
	}
}

// AppendBlocks gives more blocks to a request, in the batch or not.
func (b *InputBatch) AppendBlocks(r *Request, blocks []int32) {
	r.Blocks = append(r.Blocks, blocks...)
	if row, ok := b.index[r.ID]; ok {
		b.table.append(row, blocks)
	}
}

// DropBlocks takes every block from a request, in the batch or not.
func (b *InputBatch) DropBlocks(r *Request) {
	r.Blocks = r.Blocks[:0]
	if row, ok := b.index[r.ID]; ok {
		b.table.clear(row)
	}
}

// Condense moves the highest row into the lowest hole until none is left.
func (b *InputBatch) Condense() {
	b.partition(func(r *Request) bool { return r != nil })
	b.rows = b.rows[:len(b.index)]
}

// Reorder puts the decoding requests of a condensed batch first.
func (b *InputBatch) Reorder() { b.partition((*Request).Decodes) }

// partition moves the rows for which first holds to the front, in the fewest swaps.
func (b *InputBatch) partition(first func(*Request) bool) {
	for low, high := 0, len(b.rows)-1; low < high; {
		switch {
		case first(b.rows[low]):
			low++
		case !first(b.rows[high]):
			high--
		default:
			b.Swap(low, high)
		}
	}
}

// Swap exchanges two rows.
func (b *InputBatch) Swap(i, j int) {
	b.rows[i], b.rows[j] = b.rows[j], b.rows[i]
	b.table.swap(i, j)
	for _, row := range [...]int{i, j} {
		if r := b.rows[row]; r != nil {
			b.index[r.ID] = row
		}
	}
}

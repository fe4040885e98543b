// Package batch holds the requests that a worker is running, from step to step,
// so that a step costs only what changed. It trusts its arguments: the model
// runner checks a whole step before it changes anything here.
package batch

import (
	"slices"
	"sort"

	"github.com/belay-engine/belay/plugin"
)

// Shape bounds a batch.
type Shape struct {
	MaxNumSeqs, MaxNumBatchedTokens, MaxModelLen int
	// BlockSize is the host's, and a multiple of each group's KernelBlockSize.
	BlockSize int
	Groups    []plugin.CacheGroup
}

// BlocksFor returns how many of the host's blocks hold numTokens tokens.
func (s Shape) BlocksFor(numTokens int) int { return (numTokens + s.BlockSize - 1) / s.BlockSize }

// Stride returns the width of a group's block table, in kernel blocks.
func (s Shape) Stride(group int) int {
	return s.BlocksFor(s.MaxModelLen) * (s.BlockSize / s.Groups[group].KernelBlockSize)
}

// FirstBlockRead returns the first of the host's blocks that a token at a position
// reads in a group.
func (s Shape) FirstBlockRead(group, position int) int {
	if window := s.Groups[group].Window; window > 0 {
		return max(0, position+1-window) / s.BlockSize
	}
	return 0
}

// InputBatch gives each scheduled request a row. A row is a pointer and a row of
// each block table, so no setting of one request can stay behind for the next.
type InputBatch struct {
	rows  []*Request // nil in a hole
	index map[plugin.RequestID]int
	// tables has an entry per cache group, which is nil for a group of states.
	tables []*BlockTable
}

// New returns an empty batch.
func New(s Shape) *InputBatch {
	tables := make([]*BlockTable, len(s.Groups))
	for i, g := range s.Groups {
		if g.Kind != plugin.RecurrentState {
			tables[i] = newBlockTable(s, i)
		}
	}
	return &InputBatch{
		rows:   make([]*Request, 0, s.MaxNumSeqs),
		index:  make(map[plugin.RequestID]int, s.MaxNumSeqs),
		tables: tables,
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

// Table returns a group's block table, or nil for a group of states.
func (b *InputBatch) Table(group int) *BlockTable { return b.tables[group] }

// paged yields the groups that have a table.
func (b *InputBatch) paged(yield func(int, *BlockTable) bool) {
	for i, table := range b.tables {
		if table != nil && !yield(i, table) {
			return
		}
	}
}

func (b *InputBatch) clear(row int) {
	for _, table := range b.paged {
		table.clear(row)
	}
}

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
	for i, table := range b.paged {
		table.append(row, r.Blocks[i])
	}
}

// Remove leaves a hole where a request was. It ignores an unknown id.
func (b *InputBatch) Remove(id plugin.RequestID) {
	if row, ok := b.index[id]; ok {
		delete(b.index, id)
		b.rows[row] = nil
		b.clear(row)
	}
}

// GiveBlocks gives a step's blocks to a request, in the batch or not. They replace
// its blocks in a group of states, and follow them in any other.
func (b *InputBatch) GiveBlocks(r *Request, groups [][]int32) {
	row, inBatch := b.index[r.ID]
	for i, blocks := range groups {
		if b.tables[i] == nil {
			r.Blocks[i] = r.Blocks[i][:0]
		} else if inBatch {
			b.tables[i].append(row, blocks)
		}
		r.Blocks[i] = append(r.Blocks[i], blocks...)
	}
}

// DropBlocks takes every block from a request, in the batch or not.
func (b *InputBatch) DropBlocks(r *Request) {
	for i := range r.Blocks {
		r.Blocks[i] = r.Blocks[i][:0]
	}
	if row, ok := b.index[r.ID]; ok {
		b.clear(row)
	}
}

// Condense moves the highest row into the lowest hole until none is left.
func (b *InputBatch) Condense() {
	b.partition(func(r *Request) bool { return r != nil })
	b.rows = b.rows[:len(b.index)]
}

// Reorder puts the decoding requests of a condensed batch first. Those that share an
// adapter become neighbours, so that a device can update them as one matrix.
func (b *InputBatch) Reorder() {
	b.partition((*Request).Decodes)
	sort.Sort(decodesByAdapter{b})
}

// decodesByAdapter sorts the first rows of a partitioned batch.
type decodesByAdapter struct{ *InputBatch }

func (b decodesByAdapter) Len() int {
	return sort.Search(len(b.rows), func(i int) bool { return !b.rows[i].Decodes() })
}

func (b decodesByAdapter) Less(i, j int) bool {
	first, second := b.rows[i].Adapter, b.rows[j].Adapter
	return second != nil && (first == nil || first.Serial < second.Serial)
}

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
	for _, table := range b.paged {
		table.swap(i, j)
	}
	for _, row := range [...]int{i, j} {
		if r := b.rows[row]; r != nil {
			b.index[r.ID] = row
		}
	}
}

package batch

// BlockTable holds the block ids of each row of a batch, as the attention
// kernels see them: a host's block b that is k kernel blocks long appears as
// b·k to b·k+k-1.
//
// Entries past a row's count are zero, so a vacant row can serve as padding.
// Operations touch only counted entries; the rest of the table never becomes
// resident.
type BlockTable struct {
	blockSize int // of the kernel
	split     int // kernel blocks in one of the host's
	stride    int
	ids       []int32
	counts    []int
	slots     []int32
}

func newBlockTable(s Shape) *BlockTable {
	return &BlockTable{
		blockSize: s.KernelBlockSize,
		split:     s.BlockSize / s.KernelBlockSize,
		stride:    s.Stride(),
		ids:       make([]int32, s.MaxNumSeqs*s.Stride()),
		counts:    make([]int, s.MaxNumSeqs),
		slots:     make([]int32, s.MaxNumBatchedTokens),
	}
}

// Rows returns the first n rows, each [Shape.Stride] wide.
func (t *BlockTable) Rows(n int) []int32 { return t.ids[:n*t.stride] }

// SlotMapping returns the cache slot of each of a step's positions, where row i
// has those from queryStartLoc[i] to queryStartLoc[i+1]-1. The result is valid
// until the next call, and has the capacity for a full step.
func (t *BlockTable) SlotMapping(queryStartLoc, positions []int32) []int32 {
	slots, size := t.slots[:len(positions)], int32(t.blockSize)
	for row := range len(queryStartLoc) - 1 {
		blocks := t.span(row, t.counts[row])
		for i := queryStartLoc[row]; i < queryStartLoc[row+1]; i++ {
			slots[i] = blocks[positions[i]/size]*size + positions[i]%size
		}
	}
	return slots
}

// span returns the first n entries of a row.
func (t *BlockTable) span(row, n int) []int32 {
	return t.ids[row*t.stride : (row+1)*t.stride : (row+1)*t.stride][:n]
}

func (t *BlockTable) append(row int, blocks []int32) {
	added := t.span(row, t.counts[row]+len(blocks)*t.split)[t.counts[row]:]
	for i := range added {
		added[i] = blocks[i/t.split]*int32(t.split) + int32(i%t.split)
	}
	t.counts[row] += len(added)
}

func (t *BlockTable) clear(row int) {
	clear(t.span(row, t.counts[row]))
	t.counts[row] = 0
}

func (t *BlockTable) swap(i, j int) {
	n := max(t.counts[i], t.counts[j])
	a, b := t.span(i, n), t.span(j, n)
	for k := range a {
		a[k], b[k] = b[k], a[k]
	}
	t.counts[i], t.counts[j] = t.counts[j], t.counts[i]
}

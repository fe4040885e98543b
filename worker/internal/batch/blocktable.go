package batch

// BlockTable holds the block ids of each row of a batch, as the attention
// kernels see them: a host's block b that is k kernel blocks long appears as
// b·k to b·k+k-1. A block that the host left out appears as block 0.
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
}

func newBlockTable(s Shape, group int) *BlockTable {
	return &BlockTable{
		blockSize: s.Groups[group].KernelBlockSize,
		split:     s.BlockSize / s.Groups[group].KernelBlockSize,
		stride:    s.Stride(group),
		ids:       make([]int32, s.MaxNumSeqs*s.Stride(group)),
		counts:    make([]int, s.MaxNumSeqs),
	}
}

// Rows returns the first n rows, each [Shape.Stride] wide.
func (t *BlockTable) Rows(n int) []int32 { return t.ids[:n*t.stride] }

// AppendSlots appends the cache slots of n positions of a row, from first on.
func (t *BlockTable) AppendSlots(slots []int32, row, first, n int) []int32 {
	blocks := t.span(row, t.counts[row])
	for position := first; position < first+n; position++ {
		slots = append(slots, blocks[position/t.blockSize]*int32(t.blockSize)+int32(position%t.blockSize))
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
		added[i] = max(blocks[i/t.split], 0)*int32(t.split) + int32(i%t.split)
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

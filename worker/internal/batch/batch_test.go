package batch

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/plugin"
)

var small = Shape{MaxNumSeqs: 6, MaxNumBatchedTokens: 16, MaxModelLen: 10, BlockSize: 4, Groups: []plugin.CacheGroup{{KernelBlockSize: 4}}}

// letters names each row by its id, and a hole by a dot.
func letters(b *InputBatch) string {
	var s []rune
	for _, r := range b.Rows() {
		if r == nil {
			s = append(s, '.')
		} else {
			s = append(s, rune(r.ID))
		}
	}
	return string(s)
}

func TestAddFillsTheLowestHoleAndCondenseMovesTheHighestRow(t *testing.T) {
	b := New(small)
	for _, id := range "ABCDE" {
		b.Add(&Request{ID: plugin.RequestID(id), Blocks: [][]int32{{id}}})
	}
	b.Remove('A')
	b.Remove('C')
	b.Remove('Z')
	b.Add(&Request{ID: 'F', Blocks: [][]int32{{'F', 'f'}}})
	assert.Equal(t, "FB.DE", letters(b))
	b.Condense()
	assert.Equal(t, "FBED", letters(b))
	assert.Equal(t, []int32{'F', 'f', 0, 'B', 0, 0, 'E', 0, 0, 'D', 0, 0, 0, 0, 0}, b.Table(0).Rows(5))
}

func TestSwappedRowsKeepTheirOwnBlocks(t *testing.T) {
	b := New(small)
	b.Add(&Request{ID: 'A', Blocks: [][]int32{{1, 2, 3}}, Work: plugin.Work{NumScheduled: 3}})
	b.Add(&Request{ID: 'B', Blocks: [][]int32{{4}}, Work: plugin.Work{NumScheduled: 3, Drafts: []int32{7, 7}}})
	b.Reorder()
	assert.Equal(t, "BA", letters(b))
	assert.Equal(t, []int32{4, 0, 0, 1, 2, 3}, b.Table(0).Rows(2))
	b.Swap(0, 1)
	assert.Equal(t, "AB", letters(b))
	assert.Equal(t, []int32{1, 2, 3, 4, 0, 0}, b.Table(0).Rows(2))
}

func TestDecodesThatShareAnAdapterBecomeNeighbours(t *testing.T) {
	b, first, second := New(small), &Adapter{Serial: 1}, &Adapter{Serial: 2}
	for i, adapter := range []*Adapter{second, first, second, nil} {
		b.Add(&Request{ID: 'A' + plugin.RequestID(i), Blocks: [][]int32{{int32(i)}}, Adapter: adapter, Work: plugin.Work{NumScheduled: 1}})
	}
	b.Add(&Request{ID: 'P', Blocks: [][]int32{{4}}, Work: plugin.Work{NumScheduled: 3}})
	b.Reorder()
	assert.Regexp(t, "^DB(AC|CA)P$", letters(b))
	before := letters(b)
	b.Reorder()
	assert.Equal(t, before, letters(b), "a sorted batch stays as it is")
}

func TestKernelBlocksSplitTheHostsBlocksAndKeepTheirSlots(t *testing.T) {
	shape := small
	shape.Groups = []plugin.CacheGroup{{KernelBlockSize: 2}}
	b := New(shape)
	b.Add(&Request{ID: 1, Blocks: [][]int32{{3, 7}}})
	assert.Equal(t, []int32{6, 7, 14, 15, 0, 0}, b.Table(0).Rows(1))
	assert.Equal(t, []int32{13, 14, 15, 28, 29, 30}, b.Table(0).AppendSlots(nil, 0, 1, 6))
}

// naiveBatch is an [InputBatch] with no index and no table.
type naiveBatch struct {
	shape  Shape
	rows   []*Request
	blocks map[*Request][]int32
}

func (n *naiveBatch) add(r *Request) {
	if hole := slices.Index(n.rows, nil); hole >= 0 {
		n.rows[hole] = r
	} else {
		n.rows = append(n.rows, r)
	}
}

func (n *naiveBatch) condense() {
	for slices.Contains(n.rows, nil) {
		last := n.rows[len(n.rows)-1]
		n.rows = n.rows[:len(n.rows)-1]
		if last != nil {
			n.add(last)
		}
	}
}

func (n *naiveBatch) check(t *rapid.T, b *InputBatch) {
	require.True(t, slices.Equal(n.rows, b.Rows()), "rows %q", letters(b))
	stride, split := n.shape.Stride(0), int32(n.shape.BlockSize/n.shape.Groups[0].KernelBlockSize)
	table := make([]int32, n.shape.MaxNumSeqs*stride)
	for row, r := range n.rows {
		ids := table[row*stride:][:0]
		for _, block := range n.blocks[r] {
			for k := range split {
				ids = append(ids, block*split+k)
			}
		}
		if last := len(n.blocks[r]) - 1; last >= 0 {
			offset := int32(row % n.shape.BlockSize)
			want := n.blocks[r][last]*int32(n.shape.BlockSize) + offset
			require.Equal(t, []int32{want}, b.Table(0).AppendSlots(nil, row, last*n.shape.BlockSize+int(offset), 1))
		}
	}
	require.Equal(t, table, b.Table(0).Rows(n.shape.MaxNumSeqs))
	for r := range n.blocks {
		row, ok := b.Row(r.ID)
		if !ok {
			row = -1
		}
		require.Equal(t, slices.Index(n.rows, r), row)
	}
}

func TestInputBatchMatchesNaiveModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		shape := small
		shape.Groups = []plugin.CacheGroup{{KernelBlockSize: rapid.SampledFrom([]int{4, 2, 1}).Draw(t, "kernel block size")}}
		b, n := New(shape), &naiveBatch{shape: shape, blocks: map[*Request][]int32{}}
		requests := make([]*Request, shape.MaxNumSeqs)
		for i := range requests {
			requests[i] = &Request{ID: plugin.RequestID('A' + i), Blocks: make([][]int32, 1), Work: plugin.Work{NumScheduled: 1 + i%2}}
			n.blocks[requests[i]] = nil
		}
		some := func(t *rapid.T) *Request { return requests[rapid.IntRange(0, len(requests)-1).Draw(t, "request")] }
		t.Repeat(map[string]func(*rapid.T){
			"": func(t *rapid.T) { n.check(t, b) },
			"add": func(t *rapid.T) {
				for _, r := range []*Request{some(t), some(t)} {
					if !slices.Contains(n.rows, r) {
						b.Add(r)
						n.add(r)
					}
				}
			},
			"remove": func(t *rapid.T) {
				r := some(t)
				b.Remove(r.ID)
				if row := slices.Index(n.rows, r); row >= 0 {
					n.rows[row] = nil
				}
			},
			"append blocks": func(t *rapid.T) {
				r := some(t)
				blocks := rapid.SliceOfN(rapid.Int32Range(0, 50), 0, 3-len(n.blocks[r])).Draw(t, "blocks")
				b.GiveBlocks(r, [][]int32{blocks})
				n.blocks[r] = slices.Concat(n.blocks[r], blocks)
			},
			"drop blocks": func(t *rapid.T) {
				r := some(t)
				b.DropBlocks(r)
				n.blocks[r] = nil
			},
			"swap": func(t *rapid.T) {
				if len(n.rows) == 0 {
					t.Skip()
				}
				row := rapid.IntRange(0, len(n.rows)-1)
				i, j := row.Draw(t, "i"), row.Draw(t, "j")
				b.Swap(i, j)
				n.rows[i], n.rows[j] = n.rows[j], n.rows[i]
			},
			"condense": func(*rapid.T) {
				b.Condense()
				n.condense()
			},
			"reorder": func(t *rapid.T) {
				b.Condense()
				n.condense()
				b.Reorder()
				require.ElementsMatch(t, n.rows, b.Rows())
				require.True(t, slices.IsSortedFunc(b.Rows(), func(x, y *Request) int { return x.NumScheduled - y.NumScheduled }))
				n.rows = slices.Clone(b.Rows())
			},
		})
	})
}

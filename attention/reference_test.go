package attention_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/attention"
)

// A scale of ln 2 makes each key's weight 2^(q·k).
const ln2 = float32(math.Ln2)

// chunk is a step of one request, in blocks of 2.
func chunk(table []int32, positions ...int32) *attention.CommonMetadata {
	m := &attention.CommonMetadata{
		NumReqs: 1, NumActualReqs: 1,
		QueryStartLoc: []int32{0, int32(len(positions))}, Positions: positions,
		BlockSize: 2, BlockTable: table, BlockTableStride: len(table),
	}
	for _, p := range positions {
		m.SlotMapping = append(m.SlotMapping, table[p/2]*2+p%2)
	}
	return m
}

func TestReferenceIsCausalHoweverThePromptIsChunked(t *testing.T) {
	spec := attention.Spec{Heads: 1, KVHeads: 1, HeadSize: 2, Scale: ln2, BlockSize: 2}
	q := []float32{5, 5, 2, 0, 1, 1}
	k := []float32{1, 0, 0, 1, 1, 1}
	v := []float32{10, 0, 0, 20, 4, 8}
	// The weights are 1; 4 and 1; 2, 2 and 4.
	want := []float32{10, 0, 40.0 / 5, 20.0 / 5, (20 + 16) / 8.0, (40 + 32) / 8.0}
	for _, ends := range [][]int{{3}, {1, 3}, {2, 3}, {1, 2, 3}} {
		r, out, from := attention.NewReference(spec, 4), make([]float32, 6), 0
		for _, to := range ends {
			step := chunk([]int32{3, 1}, []int32{0, 1, 2}[from:to]...)
			r.Forward(out[2*from:2*to], q[2*from:2*to], k[2*from:2*to], v[2*from:2*to], step)
			from = to
		}
		assert.InDeltaSlice(t, want, out, 1e-5, "chunks end at %v", ends)
	}
}

func TestReferenceGroupsNeighbouringQueryHeads(t *testing.T) {
	r := attention.NewReference(attention.Spec{Heads: 4, KVHeads: 2, HeadSize: 1, Scale: ln2, BlockSize: 2}, 1)
	q := []float32{0, 0, 0, 0, 1, 2, 1, 2}
	k := []float32{0, 1, 1, 0}
	v := []float32{0, 30, 15, 0}
	out := make([]float32, 8)
	r.Forward(out, q, k, v, chunk([]int32{0}, 0, 1))
	// For the second token the weights are 1:2 and 1:4 in KV head 0, 2:1 and 4:1 in head 1.
	assert.InDeltaSlice(t, []float32{0, 0, 30, 30, 10, 12, 20, 24}, out, 1e-5)
}

func TestReferenceSharesBlocksWithinAStepAndIgnoresPadding(t *testing.T) {
	r := attention.NewReference(attention.Spec{Heads: 1, KVHeads: 1, HeadSize: 1, Scale: 1, BlockSize: 2}, 2)
	// The first request reads block 0, which the second fills. The third is padding.
	step := &attention.CommonMetadata{
		NumReqs: 3, NumActualReqs: 2, QueryStartLoc: []int32{0, 1, 3, 4},
		Positions: []int32{2, 0, 1, 0}, SlotMapping: []int32{2, 0, 1, attention.PaddingSlot},
		BlockSize: 2, BlockTable: []int32{0, 1, 0, 0, 0, 0}, BlockTableStride: 2,
	}
	// Equal scores give the mean, even where their exponentials overflow.
	large, out := []float32{100, 100, 100, 100}, []float32{7, 7, 7, 7}
	r.Forward(out, large, large, []float32{9, 1, 5, 1000}, step)
	assert.InDeltaSlice(t, []float32{5, 1, 3, 0}, out, 1e-6)
}

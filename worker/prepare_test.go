package worker

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/batch"
)

// workedExample has A decoding, B on top of A's first block, and C's first chunk.
func workedExample() (*inputBuilder, *batch.InputBatch) {
	shape := batch.Shape{MaxNumSeqs: 5, MaxNumBatchedTokens: 16, MaxModelLen: 12, BlockSize: 4, Groups: []plugin.CacheGroup{{KernelBlockSize: 4}}}
	b := batch.New(shape)
	b.Add(&batch.Request{ID: 'A', Tokens: sequence(10, 7), NumPrompt: 5, Blocks: [][]int32{{3, 7}}, Work: plugin.Work{NumComputed: 6, NumScheduled: 1}})
	b.Add(&batch.Request{ID: 'B', Tokens: sequence(10, 9), NumPrompt: 9, Blocks: [][]int32{{3, 5, 9}}, Work: plugin.Work{NumComputed: 4, NumScheduled: 5}})
	b.Add(&batch.Request{ID: 'C', Tokens: sequence(30, 10), NumPrompt: 10, Blocks: [][]int32{{2}}, Work: plugin.Work{NumScheduled: 3}})
	return newInputBuilder(shape, true), b
}

func TestPrepareInputsOfAMixedStep(t *testing.T) {
	inputs, b := workedExample()
	inputs.prepare(b)
	assert.Equal(t, Inputs{
		Tokens:        []int32{16, 14, 15, 16, 17, 18, 30, 31, 32},
		LogitsIndices: []int32{0, 5, 8},
		Attention: attention.CommonMetadata{
			State:   attention.ChunkedPrefill,
			NumReqs: 3, NumActualReqs: 3, NumInputTokens: 9, NumActualTokens: 9, MaxQueryLen: 5, MaxSeqLen: 9,
			QueryStartLoc: []int32{0, 1, 6, 9},
			SeqLens:       []int32{7, 9, 3},
			NumComputed:   []int32{6, 4, 0},
			IsPrefilling:  []bool{false, true, true},
			Positions:     []int32{6, 4, 5, 6, 7, 8, 0, 1, 2},
			SlotMapping:   []int32{30, 20, 21, 22, 23, 36, 8, 9, 10},
			BlockSize:     4, BlockTableStride: 3,
			BlockTable: []int32{3, 7, 0, 3, 5, 9, 2, 0, 0},
		},
	}, inputs.groups[0])
	for row, want := range []bool{true, true, false} {
		assert.Equal(t, want, b.Rows()[row].Yields())
	}
}

func TestDraftsFollowTheKnownTokensAndEachNeedsLogits(t *testing.T) {
	inputs, b := workedExample()
	b.Remove('C')
	b.Condense()
	b.Rows()[1].Schedule(plugin.Work{NumComputed: 8, NumScheduled: 3, Drafts: []int32{1, 2}})
	inputs.prepare(b)
	assert.Equal(t, attention.SpecDecoding, inputs.Attention.State)
	assert.Equal(t, []int32{16, 18, 1, 2}, inputs.Tokens)
	assert.Equal(t, []int32{0, 1, 2, 3}, inputs.LogitsIndices)
	assert.Equal(t, []int32{30, 36, 37, 38}, inputs.groups[0].Attention.SlotMapping)
}

func TestPaddingHoldsNothingOfAnEarlierStep(t *testing.T) {
	inputs, b := workedExample()
	inputs.prepare(b)
	inputs.pad(3, b)
	assert.Equal(t, []int32{0, 1, 6, 9}, inputs.Attention.QueryStartLoc, "an exact fit gets no padding")
	inputs.pad(5, b)
	assert.Equal(t, []int32{0, 1, 6, 9, 10, 11}, inputs.Attention.QueryStartLoc)
	assert.Equal(t, []int32{0, 5, 8, 9, 10}, inputs.LogitsIndices)

	b.Remove('B')
	b.Remove('C')
	b.Condense()
	inputs.prepare(b)
	inputs.pad(4, b)
	assert.Equal(t, Inputs{
		Tokens:        []int32{16, 0, 0, 0},
		LogitsIndices: []int32{0, 1, 2, 3},
		Attention: attention.CommonMetadata{
			State:   attention.DecodeOnly,
			NumReqs: 4, NumActualReqs: 1, NumInputTokens: 4, NumActualTokens: 1, MaxQueryLen: 1, MaxSeqLen: 7,
			QueryStartLoc: []int32{0, 1, 2, 3, 4},
			SeqLens:       []int32{7, 0, 0, 0},
			NumComputed:   []int32{6, 0, 0, 0},
			IsPrefilling:  make([]bool, 4),
			Positions:     []int32{6, 0, 0, 0},
			SlotMapping:   []int32{30, -1, -1, -1},
			BlockSize:     4, BlockTableStride: 3,
			BlockTable: slices.Concat([]int32{3, 7, 0}, make([]int32, 9)),
		},
	}, inputs.groups[0])
}

func TestEachGroupHasItsOwnSlots(t *testing.T) {
	shape := batch.Shape{MaxNumSeqs: 3, MaxNumBatchedTokens: 16, MaxModelLen: 12, BlockSize: 4, Groups: []plugin.CacheGroup{
		{Kind: plugin.SlidingWindow, Window: 3, KernelBlockSize: 4}, {Kind: plugin.RecurrentState, KernelBlockSize: 4},
	}}
	inputs, b := newInputBuilder(shape, true), batch.New(shape)
	b.Add(&batch.Request{
		ID: 'A', Tokens: sequence(10, 8), NumPrompt: 5, Blocks: [][]int32{{plugin.NoBlock, 7, 2}, {4, 4, 1}},
		Work: plugin.Work{NumComputed: 7, NumScheduled: 2, Drafts: []int32{9}},
	})
	b.Add(&batch.Request{ID: 'B', Tokens: sequence(10, 9), NumPrompt: 9, Blocks: [][]int32{{5}, {plugin.NoBlock, 6}}, Work: plugin.Work{NumScheduled: 3}})
	inputs.prepare(b)
	inputs.pad(3, b)
	window, state := &inputs.groups[0].Attention, &inputs.groups[1].Attention
	assert.Equal(t, []int32{31, 8, 20, 21, 22, -1}, window.SlotMapping)
	assert.Equal(t, []int32{0, 7, 2, 5, 0, 0, 0, 0, 0}, window.BlockTable)
	assert.Equal(t, []int32{4, 1, -1, -1, 6, -1}, state.SlotMapping)
	assert.Equal(t, []int32{4, -1, -1}, state.InitialStates)
	assert.Equal(t, window.Positions, state.Positions)
}

func TestAUniformStepHasPaddingBeforeEachRequest(t *testing.T) {
	shape := batch.Shape{MaxNumSeqs: 3, MaxNumBatchedTokens: 16, MaxModelLen: 12, BlockSize: 4, Groups: []plugin.CacheGroup{
		{Kind: plugin.FullAttention, KernelBlockSize: 4}, {Kind: plugin.RecurrentState, KernelBlockSize: 4},
	}}
	inputs, b := newInputBuilder(shape, true), batch.New(shape)
	b.Add(&batch.Request{
		ID: 'A', Tokens: sequence(10, 8), NumPrompt: 5, Blocks: [][]int32{{3, 7, 2}, {4, 4, 1}},
		Work: plugin.Work{NumComputed: 7, NumScheduled: 2, Drafts: []int32{9}},
	})
	b.Add(&batch.Request{ID: 'B', Tokens: sequence(20, 4), NumPrompt: 3, Blocks: [][]int32{{5}, {6, 6}}, Work: plugin.Work{NumComputed: 3, NumScheduled: 1}})
	inputs.prepareUniform(b, 3)
	inputs.pad(3, b)
	inputs.padLogits(6)
	full, state := &inputs.groups[0].Attention, &inputs.groups[1].Attention
	assert.Equal(t, []int32{0, 17, 9, 0, 0, 23, 0, 0, 0}, inputs.Tokens)
	assert.Equal(t, []int32{0, 7, 8, 0, 0, 3, 0, 0, 0}, full.Positions)
	assert.Equal(t, []int32{1, 2, 5, 6, 0, 0}, inputs.LogitsIndices)
	assert.Equal(t, []int32{0, 3, 6, 9}, full.QueryStartLoc)
	assert.Equal(t, []int{1, 5, 6}, []int{full.FirstToken(0), full.FirstToken(1), full.FirstToken(2)})
	assert.Equal(t, []int32{9, 4, 0}, full.SeqLens)
	assert.Equal(t, 3, full.NumActualTokens)
	assert.Equal(t, []int32{-1, 31, 8, -1, -1, 23, -1, -1, -1}, full.SlotMapping)
	assert.Equal(t, []int32{-1, 4, 1, -1, -1, 6, -1, -1, -1}, state.SlotMapping)
}

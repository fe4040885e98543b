package worker

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/batch"
)

// inputBuilder fills a step's [Inputs], in buffers that it keeps. It is
// arithmetic only, and needs no device.
type inputBuilder struct {
	// Inputs holds what all cache groups share, and groups adds each one's blocks to that.
	Inputs
	groups         []Inputs
	shape          batch.Shape
	chunkedPrefill bool
	rows           []attention.Row
}

func newInputBuilder(shape batch.Shape, chunkedPrefill bool) *inputBuilder {
	seqs, tokens := shape.MaxNumSeqs, shape.MaxNumBatchedTokens
	groups := make([]Inputs, len(shape.Groups))
	for i := range groups {
		groups[i].Attention.SlotMapping = make([]int32, 0, tokens)
		if shape.Groups[i].Kind == plugin.RecurrentState {
			groups[i].Attention.InitialStates = make([]int32, 0, seqs)
		}
	}
	return &inputBuilder{
		groups: groups, shape: shape, chunkedPrefill: chunkedPrefill,
		rows: make([]attention.Row, 0, seqs),
		Inputs: Inputs{
			Tokens:        make([]int32, 0, tokens),
			LogitsIndices: make([]int32, 0, tokens),
			Attention: attention.CommonMetadata{
				QueryStartLoc: make([]int32, 1, seqs+1),
				SeqLens:       make([]int32, 0, seqs),
				NumComputed:   make([]int32, 0, seqs),
				IsPrefilling:  make([]bool, 0, seqs),
				Positions:     make([]int32, 0, tokens),
			},
		},
	}
}

// prepare is the second stage: it lays out the batch's step, without padding.
func (b *inputBuilder) prepare(requests *batch.InputBatch) { b.prepareUniform(requests, 0) }

// prepareUniform puts padding before each request's tokens, until it has width of them.
// There it needs no keys but the request's own, and changes no length.
func (b *inputBuilder) prepareUniform(requests *batch.InputBatch, width int) {
	b.reset()
	b.Attention.Width, b.Attention.MaxQueryLen = width, width
	for _, r := range requests.Rows() {
		b.padTokens(width - r.NumScheduled)
		end := r.NumComputed + r.NumScheduled - len(r.Drafts)
		b.Tokens = append(append(b.Tokens, r.Tokens[r.NumComputed:end]...), r.Drafts...)
		b.add(attention.Row{Computed: r.NumComputed, Scheduled: r.NumScheduled, Drafts: len(r.Drafts)}, r.NumComputed < r.NumPrompt)
	}
	b.finish(requests)
}

// prepareDummy lays out a step for profiling. Every token is 0, stores nothing in
// the cache and reads block 0. The batch must be empty.
func (b *inputBuilder) prepareDummy(rows []attention.Row, empty *batch.InputBatch) {
	b.reset()
	for _, row := range rows {
		b.Tokens = append(b.Tokens, make([]int32, row.Scheduled)...)
		b.add(row, row.Computed == 0 || row.Scheduled > 1+row.Drafts)
	}
	b.finish(empty)
}

// pad adds padding requests until there are numReqs.
func (b *inputBuilder) pad(numReqs int, requests *batch.InputBatch) {
	m := &b.Attention
	for ; m.NumReqs < numReqs; m.NumReqs++ {
		b.LogitsIndices = append(b.LogitsIndices, int32(len(b.Tokens)))
		b.padTokens(max(m.Width, 1))
		m.QueryStartLoc = append(m.QueryStartLoc, int32(len(b.Tokens)))
		m.SeqLens = append(m.SeqLens, 0)
		m.NumComputed = append(m.NumComputed, 0)
		m.IsPrefilling = append(m.IsPrefilling, false)
		m.MaxQueryLen = max(m.MaxQueryLen, 1)
	}
	m.NumInputTokens = len(b.Tokens)
	b.extendGroups(requests)
}

func (b *inputBuilder) padTokens(n int) {
	for range n {
		b.Tokens, b.Attention.Positions = append(b.Tokens, 0), append(b.Attention.Positions, 0)
	}
}

// padLogits asks for more logits, which are dropped, until there are so many rows.
func (b *inputBuilder) padLogits(rows int) {
	for len(b.LogitsIndices) < rows {
		b.LogitsIndices = append(b.LogitsIndices, 0)
	}
	for i := range b.groups {
		b.groups[i].LogitsIndices = b.LogitsIndices
	}
}

func (b *inputBuilder) reset() {
	m := &b.Attention
	b.rows, b.Tokens, b.LogitsIndices = b.rows[:0], b.Tokens[:0], b.LogitsIndices[:0]
	*m = attention.CommonMetadata{
		QueryStartLoc: m.QueryStartLoc[:1],
		SeqLens:       m.SeqLens[:0],
		NumComputed:   m.NumComputed[:0],
		IsPrefilling:  m.IsPrefilling[:0],
		Positions:     m.Positions[:0],
	}
}

// add describes the request whose tokens were appended last.
func (b *inputBuilder) add(row attention.Row, prefilling bool) {
	m := &b.Attention
	end, length := len(b.Tokens), row.Computed+row.Scheduled
	for position := row.Computed; position < length; position++ {
		m.Positions = append(m.Positions, int32(position))
	}
	for i := end - 1 - row.Drafts; i < end; i++ {
		b.LogitsIndices = append(b.LogitsIndices, int32(i))
	}
	b.rows = append(b.rows, row)
	m.QueryStartLoc = append(m.QueryStartLoc, int32(end))
	m.SeqLens = append(m.SeqLens, int32(length))
	m.NumComputed = append(m.NumComputed, int32(row.Computed))
	m.IsPrefilling = append(m.IsPrefilling, prefilling)
	m.NumActualTokens += row.Scheduled
	m.MaxQueryLen, m.MaxSeqLen = max(m.MaxQueryLen, row.Scheduled), max(m.MaxSeqLen, length)
}

func (b *inputBuilder) finish(requests *batch.InputBatch) {
	m := &b.Attention
	m.State = attention.Classify(b.rows, b.chunkedPrefill)
	m.NumReqs, m.NumActualReqs = len(b.rows), len(b.rows)
	m.NumInputTokens = len(b.Tokens)
	for i := range b.groups {
		own := &b.groups[i].Attention
		own.SlotMapping, own.InitialStates = own.SlotMapping[:0], own.InitialStates[:0]
		for row, r := range requests.Rows() {
			if table := requests.Table(i); table != nil {
				own.SlotMapping = table.AppendSlots(padSlots(own.SlotMapping, m.FirstToken(row)), row, r.NumComputed, r.NumScheduled)
			} else {
				// Only the states from the last known token on are stored.
				own.SlotMapping = append(padSlots(own.SlotMapping, int(m.QueryStartLoc[row+1])-1-len(r.Drafts)), r.Blocks[i][1:]...)
				own.InitialStates = append(own.InitialStates, r.Blocks[i][0])
			}
		}
	}
	b.extendGroups(requests)
}

// extendGroups gives each group the shared arrays, and pads its own to match.
func (b *inputBuilder) extendGroups(requests *batch.InputBatch) {
	for i := range b.groups {
		own := &b.groups[i].Attention
		slots, states := own.SlotMapping, own.InitialStates
		b.groups[i] = b.Inputs
		own.SlotMapping = padSlots(slots, own.NumInputTokens)
		if table := requests.Table(i); table != nil {
			own.BlockSize, own.BlockTableStride, own.BlockTable = b.shape.Groups[i].KernelBlockSize, b.shape.Stride(i), table.Rows(own.NumReqs)
		} else {
			own.InitialStates = padSlots(states, own.NumReqs)
		}
	}
}

func padSlots(slots []int32, n int) []int32 {
	for len(slots) < n {
		slots = append(slots, attention.PaddingSlot)
	}
	return slots
}

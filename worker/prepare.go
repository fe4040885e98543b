package worker

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/worker/internal/batch"
)

// inputBuilder fills a step's [Inputs], in buffers that it keeps. It is
// arithmetic only, and needs no device.
type inputBuilder struct {
	Inputs
	shape          batch.Shape
	chunkedPrefill bool
	rows           []attention.Row
}

func newInputBuilder(shape batch.Shape, chunkedPrefill bool) *inputBuilder {
	seqs, tokens := shape.MaxNumSeqs, shape.MaxNumBatchedTokens
	return &inputBuilder{
		shape: shape, chunkedPrefill: chunkedPrefill,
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
func (b *inputBuilder) prepare(requests *batch.InputBatch) {
	b.reset()
	for _, r := range requests.Rows() {
		end := r.NumComputed + r.NumScheduled - len(r.Drafts)
		b.Tokens = append(append(b.Tokens, r.Tokens[r.NumComputed:end]...), r.Drafts...)
		b.add(attention.Row{Computed: r.NumComputed, Scheduled: r.NumScheduled, Drafts: len(r.Drafts)}, r.NumComputed < r.NumPrompt)
	}
	m := &b.Attention
	m.SlotMapping = requests.Table().SlotMapping(m.QueryStartLoc, m.Positions)
	b.finish(requests.Table())
}

// prepareDummy lays out a step for profiling. Every token is 0, stores nothing in
// the cache and reads block 0. The table must be empty.
func (b *inputBuilder) prepareDummy(rows []attention.Row, table *batch.BlockTable) {
	b.reset()
	m := &b.Attention
	m.SlotMapping = table.SlotMapping(nil, nil)
	for _, row := range rows {
		for range row.Scheduled {
			b.Tokens = append(b.Tokens, 0)
			m.SlotMapping = append(m.SlotMapping, attention.PaddingSlot)
		}
		b.add(row, row.Computed == 0 || row.Scheduled > 1+row.Drafts)
	}
	b.finish(table)
}

// pad adds padding requests until there are numReqs.
func (b *inputBuilder) pad(numReqs int, table *batch.BlockTable) {
	m := &b.Attention
	for ; m.NumReqs < numReqs; m.NumReqs++ {
		b.LogitsIndices = append(b.LogitsIndices, int32(len(b.Tokens)))
		b.Tokens = append(b.Tokens, 0)
		m.Positions = append(m.Positions, 0)
		m.SlotMapping = append(m.SlotMapping, attention.PaddingSlot)
		m.QueryStartLoc = append(m.QueryStartLoc, int32(len(b.Tokens)))
		m.SeqLens = append(m.SeqLens, 0)
		m.NumComputed = append(m.NumComputed, 0)
		m.IsPrefilling = append(m.IsPrefilling, false)
		m.MaxQueryLen = max(m.MaxQueryLen, 1)
	}
	m.NumInputTokens, m.BlockTable = len(b.Tokens), table.Rows(m.NumReqs)
}

func (b *inputBuilder) reset() {
	m := &b.Attention
	b.rows, b.Tokens, b.LogitsIndices = b.rows[:0], b.Tokens[:0], b.LogitsIndices[:0]
	*m = attention.CommonMetadata{
		QueryStartLoc:    m.QueryStartLoc[:1],
		SeqLens:          m.SeqLens[:0],
		NumComputed:      m.NumComputed[:0],
		IsPrefilling:     m.IsPrefilling[:0],
		Positions:        m.Positions[:0],
		BlockSize:        b.shape.KernelBlockSize,
		BlockTableStride: b.shape.Stride(),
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
	m.MaxQueryLen, m.MaxSeqLen = max(m.MaxQueryLen, row.Scheduled), max(m.MaxSeqLen, length)
}

func (b *inputBuilder) finish(table *batch.BlockTable) {
	m := &b.Attention
	m.State = attention.Classify(b.rows, b.chunkedPrefill)
	m.NumReqs, m.NumActualReqs = len(b.rows), len(b.rows)
	m.NumInputTokens, m.NumActualTokens = len(b.Tokens), len(b.Tokens)
	m.BlockTable = table.Rows(m.NumReqs)
}

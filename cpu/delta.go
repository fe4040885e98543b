package cpu

import (
	"cmp"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// deltaPassTokens is the most tokens that are prepared at once.
	deltaPassTokens = 128
	// sliceCols is the columns of a head's state that one task takes the tokens through.
	sliceCols = kernel.DeltaPanels * kernel.PanelCols
)

// deltaBackend is the [attention.DeltaBackend]. It uses the recurrent form in every
// state: a token's arithmetic is then the same however its request is chunked.
//
// A block holds each value head's state as panels, with a row per element of a key.
// The history follows: the ConvWidth-1 latest rows of QKV, in float32, oldest first.
type deltaBackend struct {
	dev  *dev
	spec attention.DeltaSpec
	// state has the type and the height of the states, and no data.
	state kernel.Panels
	// panels counts those of one head, and group the value heads per key head.
	panels, group, numBlocks int
	// zeros stands in for the block before a request's first token.
	zeros []byte
	preparer
	// results has a matrix for each worker.
	results []kernel.Matrix

	step  *attention.CommonMetadata
	valid bool
	// requestOf has each token's request. targetOf has the block that its state goes to,
	// which is the first slot at or after it.
	requestOf, targetOf []int32

	// The arguments of the Forward in progress, whose pass covers tokens from to to-1.
	out, qkv, a, b kernel.Matrix
	weights        *deltaWeights
	cache          []byte
	from, to       int
}

func newDelta(d *dev, spec attention.DeltaSpec, cfg plugin.Config) (attention.DeltaBackend, error) {
	b := &deltaBackend{
		dev: d, spec: spec, state: kernel.Panels{DType: cmp.Or(cfg.StateDType, plugin.Float32), K: spec.KeySize},
		panels: ceilDiv(spec.ValueSize, kernel.PanelCols), group: spec.ValueHeads / spec.KeyHeads,
		requestOf: make([]int32, 0, cfg.MaxNumBatchedTokens), targetOf: make([]int32, 0, cfg.MaxNumBatchedTokens),
	}
	var errs [3]error
	b.zeros, errs[0] = d.sparse.Bytes(b.blockBytes())
	b.results, errs[1] = d.newMatrices(d.pool.Threads(), deltaPassTokens, sliceCols)
	errs[2] = b.allocateRecords()
	return b, cmp.Or(errs[:]...)
}

func (b *deltaBackend) statesBytes() int { return b.spec.ValueHeads * b.panels * b.state.PanelBytes() }

func (b *deltaBackend) blockBytes() int {
	return b.statesBytes() + 4*(b.spec.ConvWidth-1)*b.spec.Channels()
}

func (b *deltaBackend) block(id int32) []byte {
	if id == attention.PaddingSlot {
		return b.zeros
	}
	return b.cache[int(id)*b.blockBytes():][:b.blockBytes()]
}

func (b *deltaBackend) Layout() attention.Layout {
	return attention.Layout{PageBytes: int64(b.blockBytes())}
}

func (b *deltaBackend) NewCache(numBlocks int) (attention.Cache, error) {
	b.numBlocks = numBlocks
	return b.dev.sparse.Bytes(numBlocks * b.blockBytes())
}

func (b *deltaBackend) Plan(step *attention.CommonMetadata) attention.Metadata {
	n := step.NumActualTokens
	b.step, b.valid = step, true
	b.requestOf, b.targetOf = slices.Grow(b.requestOf[:0], n)[:n], slices.Grow(b.targetOf[:0], n)[:n]
	for i := range step.NumActualReqs {
		if step.InitialStates[i] != attention.PaddingSlot {
			b.valid = b.valid && b.dev.inRange("block", step.InitialStates[i:i+1], b.numBlocks)
		}
		target := int32(attention.PaddingSlot)
		for token := step.QueryStartLoc[i+1] - 1; token >= step.QueryStartLoc[i]; token-- {
			if slot := step.SlotMapping[token]; slot != attention.PaddingSlot {
				target = slot
			}
			b.requestOf[token], b.targetOf[token] = int32(i), target
		}
	}
	b.valid = b.valid && b.dev.inRange("block", b.targetOf, b.numBlocks)
	return b
}

func (b *deltaBackend) Forward(out device.Tensor, in attention.DeltaInputs, w attention.Weights, cache attention.Cache, _ attention.Metadata) {
	if cache == nil || !b.valid {
		return
	}
	b.out, b.qkv, b.a, b.b, b.weights, b.cache = matrix(out), matrix(in.QKV), matrix(in.A), matrix(in.B), w.(*deltaWeights), cache.([]byte)
	tokens := b.step.NumActualTokens
	for b.from = 0; b.from < tokens; b.from = b.to {
		b.to = min(b.from+deltaPassTokens, tokens)
		b.dev.pool.Run((*prepareJob)(b), b.parts()*(b.to-b.from))
		b.dev.pool.Run((*recurJob)(b), int(b.requestOf[b.to-1]+1-b.requestOf[b.from])*b.spec.ValueHeads*b.slices())
	}
	b.dev.pool.Run((*historyJob)(b), b.step.NumActualReqs*ceilDiv(b.spec.Channels(), historyCols))
	clear(b.out.Data[tokens*b.out.Stride:])
}

// slices counts those of a head.
func (b *deltaBackend) slices() int { return ceilDiv(b.panels, kernel.DeltaPanels) }

// recurJob has a task for each slice of each head of each request in the pass. The
// columns of a state do not affect each other.
type recurJob deltaBackend

func (j *recurJob) Do(worker, task int) {
	b := (*deltaBackend)(j)
	col, head := task%b.slices()*sliceCols, task/b.slices()%b.spec.ValueHeads
	request := int(b.requestOf[b.from]) + task/b.slices()/b.spec.ValueHeads
	first, end := int(b.step.QueryStartLoc[request]), min(int(b.step.QueryStartLoc[request+1]), b.to)
	for from, to := max(first, b.from), 0; from < end; from = to {
		source := b.step.InitialStates[request]
		if from > first {
			source = b.targetOf[from-1]
		}
		for to = from + 1; to < end && b.targetOf[to] == b.targetOf[from]; {
			to++
		}
		results := b.results[worker].Slice(0, to-from).Columns(0, min(sliceCols, b.panels*kernel.PanelCols-col))
		b.dev.kernels.DeltaRule(results, b.slice(b.targetOf[from], head, col), b.slice(source, head, col), b.tokens(from, head, col))
		for i := range results.Rows {
			copy(b.out.Row(from + i)[head*b.spec.ValueSize:][col:b.spec.ValueSize], results.Row(i))
		}
	}
}

// slice returns a head's state in a block, from a column on.
func (b *deltaBackend) slice(block int32, head, col int) kernel.Panels {
	p, size := b.state, b.state.PanelBytes()
	p.Data = b.block(block)[(head*b.panels+col/kernel.PanelCols)*size:]
	p.Next = p.Data[min(kernel.DeltaPanels*size, len(p.Data)):]
	return p
}

// historyCols is the channels in a task of a historyJob.
const historyCols = 2048

// historyJob gives each slot of the step its history. It comes last, as a request's
// first slot may be the block whose history the convolution reads.
type historyJob deltaBackend

func (j *historyJob) Do(_, task int) {
	b, channels := (*deltaBackend)(j), j.spec.Channels()
	request, col := task/ceilDiv(channels, historyCols), task%ceilDiv(channels, historyCols)*historyCols
	// For the same reason the first slot is written last, and its rows move up in order.
	for token := int(b.step.QueryStartLoc[request+1]) - 1; token >= int(b.step.QueryStartLoc[request]); token-- {
		if slot := b.step.SlotMapping[token]; slot != attention.PaddingSlot {
			history := b.history(slot)
			for i := range history.Rows {
				copy(history.Row(i)[col:min(col+historyCols, channels)], b.input(request, token+1-history.Rows+i)[col:])
			}
		}
	}
}

func (b *deltaBackend) history(block int32) kernel.Matrix {
	return dense(arena.View[float32](b.block(block)[b.statesBytes():]), b.spec.ConvWidth-1, b.spec.Channels())
}

// input returns a token's row of QKV. Tokens before a request's first are in its history.
func (b *deltaBackend) input(request, token int) []float32 {
	if before := int(b.step.QueryStartLoc[request]) - token; before > 0 {
		return b.history(b.step.InitialStates[request]).Row(b.spec.ConvWidth - 1 - before)
	}
	return b.qkv.Row(token)
}

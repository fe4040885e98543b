//go:build linux && cgo

package ascend

import (
	"iter"
	"math"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// deltaStep is a step as the delta rule's operators take it. Its tensors are int32 columns.
type deltaStep struct {
	// initial holds the block that each request starts from, and lengths the size of its tail.
	initial, lengths device.Tensor
	// tails lists the tokens of all tails, and slots their blocks.
	tails, slots device.Tensor
	// uniform says that a request may have padding before its tokens. In its tail that comes
	// last, where it changes none of the request's states.
	uniform bool
	// taps and kept list rows of [deltaInputs.joined]. Each earlier tap of the convolution
	// has one for each token, and kept has the history after each token of tails.
	taps []device.Tensor
	kept device.Tensor

	// moveFrom and moveTo list the blocks whose states are copied before the step.
	moveFrom, moveTo []int32

	chunks []chunk
	passes []chunkPass
}

// chunk is up to chunkSize tokens of one request, from first on.
type chunk struct {
	first, tokens int
	// tail is the first token of the request's tail.
	tail int
	// from is the block to start from, unless an earlier chunk of the pass has the state.
	// to is the request's first slot.
	from, to int32
}

// chunkPass is as many chunks as are computed together.
type chunkPass struct {
	chunks []chunk
	// keyRows and valueRows give a head of the step for each chunk, value head and place
	// in the chunk. A place past the chunk's tokens names the request's tail instead.
	keyRows, valueRows device.Tensor
	// live is float32, and is 1 for each place that has a token, else 0.
	live device.Tensor
	// from has each chunk's. lasts lists the last chunk of each request, and to has theirs.
	from, lasts, to device.Tensor
}

// continues reports whether chunk i starts from the state after chunk i-1.
func (p *chunkPass) continues(i int) bool {
	return 0 < i && i < len(p.chunks) && p.chunks[i].tail == p.chunks[i-1].tail
}

// indexArrays lays a step's arrays out in one mirror, so that one copy sends them. Their
// addresses follow from their lengths, so they are the same in each replay of a graph.
type indexArrays struct {
	mirror[int32]
	used int
}

// indexUnit is the number of elements that each array is aligned to.
const indexUnit = cann.CopyAlignment / 4

// take returns an empty slice with room for n elements, and those on the device.
func (a *indexArrays) take(n int) ([]int32, device.Tensor) {
	from := a.used
	a.used += roundUp(n, indexUnit)
	return a.host[from : from : from+n], a.device.Slice(from, from+n)
}

func (a *indexArrays) put(values []int32) device.Tensor {
	room, t := a.take(len(values))
	copy(room[:len(values)], values)
	return t
}

// reserveIndices allows for the most that Plan can take.
func (b *deltaBackend) reserveIndices() error {
	history, chunks := b.historyRows(), b.maxTokens/chunkSize+b.maxRequests
	arrays := 7 + history + 6*ceilDiv(chunks, b.chunks.perPass)
	b.step.taps = make([]device.Tensor, history)
	return b.indices.reserve(b.dev, plugin.Int32, 4*b.maxRequests+(2+history)*b.maxTails+history*b.maxTokens+
		chunks*((2*b.spec.ValueHeads+1)*chunkSize+3)+arrays*indexUnit)
}

func (b *deltaBackend) Plan(common *attention.CommonMetadata) attention.Metadata {
	m := &b.step
	b.indices.used, m.moveFrom, m.moveTo, m.chunks, m.passes = 0, m.moveFrom[:0], m.moveTo[:0], m.chunks[:0], m.passes[:0]
	m.uniform = common.Width > 0
	b.planTails(common)
	b.planConvolution(common)
	for i := 0; i < len(m.chunks); i += b.chunks.perPass {
		m.passes = append(m.passes, b.planPass(m.chunks[i:min(i+b.chunks.perPass, len(m.chunks))]))
	}
	// These come last, as their number varies between the replays of a graph.
	from, to := b.indices.put(m.moveFrom), b.indices.put(m.moveTo)
	b.indices.send(b.indices.used)
	b.moveStates(to, from)
	return m
}

// moveStates copies states in every layer, as many at a time as a pass has room for. The
// history needs no copy, as it is read where it is.
func (b *deltaBackend) moveStates(to, from device.Tensor) {
	for i := 0; i < from.Rows; i += b.chunks.perPass {
		end := min(i+b.chunks.perPass, from.Rows)
		moved := cann.NewTensor(address(b.chunks.product), elementType(b.stateType), end-i, b.stateSize())
		for _, c := range b.caches {
			b.dev.stream.IndexSelect(moved, matrix(c.states), vector(from.Slice(i, end)))
			b.dev.stream.Scatter(matrix(c.states), matrix(to.Slice(i, end)), moved)
		}
	}
}

// tokensOf returns where a request's own tokens start, where its tail does, and where it ends. A
// padding request has no slot, but it has a tail too.
func tokensOf(common *attention.CommonMetadata, request int) (start, tail, end int) {
	start, end = common.FirstToken(request), int(common.QueryStartLoc[request+1])
	tail = end - 1
	for tail > start && (common.Width > 0 || common.SlotMapping[tail-1] != attention.PaddingSlot) {
		tail--
	}
	return start, tail, end
}

// tailOf yields the tokens of a request's tail, and then any padding before its own tokens.
func tailOf(common *attention.CommonMetadata, request int) iter.Seq[int] {
	return func(yield func(int) bool) {
		start, tail, end := tokensOf(common, request)
		for t := tail; t < end; t++ {
			if !yield(t) {
				return
			}
		}
		for t := int(common.QueryStartLoc[request]); t < start; t++ {
			if !yield(t) {
				return
			}
		}
	}
}

// block returns id, or the given spare block in place of none.
func (b *deltaBackend) block(id int32, spare int) int32 {
	if id == attention.PaddingSlot {
		return int32(b.numBlocks + spare)
	}
	return id
}

// planTails also cuts the tokens before each tail into chunks. Those leave the state in the
// request's first slot; if there are none, it may have to be moved there.
func (b *deltaBackend) planTails(common *attention.CommonMetadata) {
	m, count := &b.step, 0
	var initial, lengths, tails, slots []int32
	initial, m.initial = b.indices.take(common.NumReqs)
	lengths, m.lengths = b.indices.take(common.NumReqs)
	for r := range common.NumReqs {
		start, tail, end := tokensOf(common, r)
		from, to := b.block(common.InitialStates[r], zeroBlock), b.block(common.SlotMapping[tail], paddingBlock)
		length := max(end-tail, common.Width)
		initial, lengths, count = append(initial, from), append(lengths, int32(length)), count+length
		if tail == start && from != to && r < common.NumActualReqs {
			m.moveFrom, m.moveTo = append(m.moveFrom, from), append(m.moveTo, to)
		}
		for first := start; first < tail; first += chunkSize {
			m.chunks, from = append(m.chunks, chunk{first, min(chunkSize, tail-first), tail, from, to}), to
		}
	}
	tails, m.tails = b.indices.take(count)
	slots, m.slots = b.indices.take(count)
	for r := range lengths {
		for t := range tailOf(common, r) {
			tails, slots = append(tails, int32(t)), append(slots, b.block(common.SlotMapping[t], paddingBlock))
		}
	}
}

func (b *deltaBackend) planConvolution(common *attention.CommonMetadata) {
	m, history := &b.step, b.historyRows()
	// row finds the input of a request's token t, which may lie before the step. Any row does for padding.
	row := func(request, start, t int) int32 {
		if t < start {
			return int32((request+1)*history + max(t-start, -history))
		}
		return int32(common.NumReqs*history + t)
	}
	var rows []int32
	for tap := range history {
		rows, m.taps[tap] = b.indices.take(common.NumInputTokens)
		for r := range common.NumReqs {
			start, _, end := tokensOf(common, r)
			for t := int(common.QueryStartLoc[r]); t < end; t++ {
				rows = append(rows, row(r, start, t-history+tap))
			}
		}
	}
	rows, m.kept = b.indices.take(m.tails.Rows * history)
	for r := range common.NumReqs {
		start := common.FirstToken(r)
		for t := range tailOf(common, r) {
			for tap := range history {
				rows = append(rows, row(r, start, t+1-history+tap))
			}
		}
	}
}

func (b *deltaBackend) planPass(chunks []chunk) chunkPass {
	p, s := chunkPass{chunks: chunks}, &b.spec
	var keyRows, valueRows, live, from, lasts, to []int32
	keyRows, p.keyRows = b.indices.take(len(chunks) * s.ValueHeads * chunkSize)
	valueRows, p.valueRows = b.indices.take(len(chunks) * s.ValueHeads * chunkSize)
	live, p.live = b.indices.take(len(chunks) * chunkSize)
	from, p.from = b.indices.take(len(chunks))
	lasts, p.lasts = b.indices.take(len(chunks))
	to, p.to = b.indices.take(len(chunks))
	for i, c := range chunks {
		var tokens [chunkSize]int
		for j := range tokens {
			weight := float32(0)
			if tokens[j] = c.tail; j < c.tokens {
				tokens[j], weight = c.first+j, 1
			}
			live = append(live, int32(math.Float32bits(weight)))
		}
		for h := range s.ValueHeads {
			keyHead := h / (s.ValueHeads / s.KeyHeads)
			for _, t := range tokens {
				keyRows, valueRows = append(keyRows, int32(t*s.KeyHeads+keyHead)), append(valueRows, int32(t*s.ValueHeads+h))
			}
		}
		if from = append(from, c.from); !p.continues(i + 1) {
			lasts, to = append(lasts, int32(i)), append(to, c.to)
		}
	}
	p.live.DType, p.lasts.Rows, p.to.Rows = plugin.Float32, len(lasts), len(to)
	return p
}

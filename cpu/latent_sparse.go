package cpu

import (
	"cmp"
	"math"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
)

// indexPassTokens is the most tokens whose scores, one for each position, are held at once.
const indexPassTokens = 32

// choices holds the positions that the tokens of a step attend to. It outlasts a layer,
// since the next may have no indexer. The zero value is that of dense attention.
type choices struct {
	topK int
	// positions has topK for each token, in order. It is not set for a token that has no
	// more than topK to choose from.
	positions []int32
}

func (c *choices) of(token int) []int32 { return c.positions[token*c.topK:][:c.topK] }

// limit returns how many of n positions a token attends to.
func (c *choices) limit(n int) int { return min(n, cmp.Or(c.topK, n)) }

// narrow restricts a task that starts at a token of the step to what was chosen. A token
// that had a choice gets a task to itself.
func (c *choices) narrow(t *task, token int) {
	if c.limit(t.position+1) <= t.position {
		t.chosen, t.position = c.of(token), c.topK-1
	}
	t.tokens = c.limit(t.end()) - t.position
}

// indexer is what a sparse backend chooses positions in.
type indexer struct {
	// pass has a task of one token for each that has a choice, and scores a row for each of those.
	pass   []task
	scores kernel.Matrix
	// panels has a row for each worker, which holds the keys of a span.
	panels kernel.Matrix
}

func (b *latentBackend) allocateIndexer(cfg plugin.Config) error {
	x, c := &b.indexer, &b.plan.choices
	x.pass, c.topK = make([]task, 0, indexPassTokens), min(b.shape.TopK, cfg.MaxModelLen)
	var errs [3]error
	x.scores, errs[0] = b.dev.newMatrix(indexPassTokens, wholePanels(cfg.MaxModelLen))
	x.panels, errs[1] = b.dev.newMatrix(b.dev.pool.Threads(), spanLen*wholePanels(b.shape.IndexSize))
	errs[2] = arena.Grow(&b.dev.sparse, &c.positions, cfg.MaxNumBatchedTokens*c.topK)
	return cmp.Or(errs[:]...)
}

// choose sets the plan's choices.
func (b *latentBackend) choose() {
	x, step := &b.indexer, b.plan.step
	for request := range step.NumActualReqs {
		for token := int(step.QueryStartLoc[request]); token < int(step.QueryStartLoc[request+1]); token++ {
			if position := int(step.Positions[token]); position >= b.plan.choices.topK {
				x.pass = append(x.pass, task{request: request, token: token, position: position, tokens: 1})
			}
			if len(x.pass) == indexPassTokens {
				b.choosePass()
			}
		}
	}
	b.choosePass()
}

// choosePass chooses for the tokens of the pass, and empties it.
func (b *latentBackend) choosePass() {
	x, spans := &b.indexer, 0
	for i := range x.pass {
		spans = max(spans, x.pass[i].endSpan())
	}
	b.dev.pool.Run((*indexJob)(b), spans*len(x.pass))
	b.dev.pool.Run((*topKJob)(b), len(x.pass))
	x.pass = x.pass[:0]
}

// indexJob has a task for each token of the pass in each span. A score adds up the
// indexer's heads in order.
type indexJob latentBackend

func (j *indexJob) Do(worker, index int) {
	b, x, s := (*latentBackend)(j), &j.indexer, &j.scratch[worker]
	row, span := index%len(x.pass), index/len(x.pass)
	t := &x.pass[row]
	if span >= t.endSpan() {
		return
	}
	rows, sums := b.cache.indexKeys, x.scores.Row(row)[t.start(span):t.reach(span)]
	keys := kernel.Pages{DType: b.layout.dtype, Data: arena.View[byte](x.panels.Row(worker)), Offsets: s.offsets[:], Ahead: s.offsets[:]}
	for i := range ceilDiv(len(sums), pageSlots) {
		s.offsets[i], s.rows = i*pageSlots*rows.size, b.rowOffsets(rows, t, t.start(span)+i*pageSlots)
		b.transposeRows(keys.Data[s.offsets[i]:], rows, &s.rows)
	}
	clear(sums)
	queries, weights := dense(matrix(b.in.IndexQ).Row(t.token), b.shape.IndexHeads, b.shape.IndexSize), matrix(b.in.IndexWeights).Row(t.token)
	for head := 0; head < queries.Rows; {
		n := (queries.Rows - head) / ceilDiv(queries.Rows-head, kernel.TileRows)
		products := s.scores.Slice(0, n).Columns(0, wholePanels(len(sums)))
		b.dev.kernels.Scores(products, queries.Slice(head, head+n), keys)
		for i := range n {
			b.dev.kernels.AddReLU(sums, products.Row(i)[:len(sums)], weights[head+i])
		}
		head += n
	}
}

// topKJob has a task for each token of the pass.
type topKJob latentBackend

func (j *topKJob) Do(_, row int) {
	t := &j.indexer.pass[row]
	selectHighest(j.plan.choices.of(t.token), j.indexer.scores.Row(row)[:t.end()])
}

// selectHighest fills chosen with the indices of the highest scores, in order. A tie goes
// to the lower index, and a NaN ranks last. It overwrites scores.
func selectHighest(chosen []int32, scores []float32) {
	ranks := arena.View[uint32](scores)
	for i, score := range scores {
		ranks[i] = rankOf(score)
	}
	// This is a radix select. It finds the lowest rank that is chosen, a byte at a time, and
	// how many ties at that rank are chosen.
	lowest, ties := uint32(0), len(chosen)
	for shift := 24; shift >= 0; shift -= 8 {
		var counts [256]int
		for _, rank := range ranks {
			if (rank^lowest)>>shift < 256 {
				counts[byte(rank>>shift)]++
			}
		}
		digit := 255
		for ; counts[digit] < ties; digit-- {
			ties -= counts[digit]
		}
		lowest |= uint32(digit) << shift
	}
	chosen = chosen[:0]
	for i, rank := range ranks {
		if rank == lowest {
			ties--
		}
		if rank > lowest || rank == lowest && ties >= 0 {
			chosen = append(chosen, int32(i))
		}
	}
}

// rankOf returns an integer that is ordered as the scores are. Both zeros have the same.
func rankOf(score float32) uint32 {
	const sign = 1 << 31
	switch bits := math.Float32bits(score); {
	case score >= 0:
		return bits | sign
	case score < 0:
		return ^bits
	}
	return 0
}

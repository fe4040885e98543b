package model

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
)

// PerRank returns the model as each of size devices holds it, or says why they
// cannot share it.
func (c Config) PerRank(size int) (Config, error) {
	switch {
	case size <= 1:
		return c, nil
	case c.Heads%size != 0:
		return c, fmt.Errorf("it does not divide the model's %d attention heads; %s", c.Heads, c.sizesThatWork())
	case !c.splitsHeads(size):
		return c, fmt.Errorf("it is neither a divisor nor a multiple of the model's %d KV heads; %s", c.KVHeads, c.sizesThatWork())
	case c.MLPSize < size || (size-1)*vocabPerRank(c.VocabSize, size) >= c.VocabSize:
		return c, fmt.Errorf("an MLP of %d and a vocabulary of %d would leave a device with no share", c.MLPSize, c.VocabSize)
	}
	c.Heads, c.KVHeads = c.Heads/size, max(c.KVHeads/size, 1)
	c.Parameters, c.Int8Parameters = c.Parameters/int64(size), c.Int8Parameters/int64(size)
	return c, nil
}

func (c Config) splitsHeads(size int) bool {
	return c.Heads%size == 0 && (c.KVHeads%size == 0 || size%c.KVHeads == 0)
}

func (c Config) sizesThatWork() string {
	var sizes []int
	for size := 1; size <= c.Heads; size++ {
		if c.splitsHeads(size) {
			sizes = append(sizes, size)
		}
	}
	return fmt.Sprintf("use one of %v", sizes)
}

func vocabPerRank(vocab, size int) int { return (vocab + size - 1) / size }

// span is a rank's share of one side of a matrix: count of its total rows or
// columns, starting at first. Rows beyond the total are zeros.
type span struct{ first, count, total int }

func whole(n int) span { return span{0, n, n} }

func (s span) isWhole() bool { return s.count == s.total }

// shares holds a rank's share of each size that ranks split.
type shares struct{ q, kv, mlp, vocab span }

func (s *Spec) sharesAt(p device.Place) shares {
	// split shares out n units. With fewer units than ranks, neighbours hold the same one.
	split := func(n, unit int) span {
		first, end := p.Rank*n/p.Size, (p.Rank+1)*n/p.Size
		return span{first * unit, max(end-first, 1) * unit, n * unit}
	}
	// AllGather takes as many logits from each rank.
	vocab := vocabPerRank(s.VocabSize, p.Size)
	return shares{
		q: split(s.Heads, s.HeadSize), kv: split(s.KVHeads, s.HeadSize), mlp: split(s.MLPSize, 1),
		vocab: span{p.Rank * vocab, vocab, s.VocabSize},
	}
}

// cut returns some rows and columns of a matrix whose elements have size bytes.
// It copies them only if they are not one run of data.
func cut(data []byte, size int, rows, cols span) []byte {
	stride, width := cols.total*size, cols.count*size
	end := min(rows.first+rows.count, rows.total)
	if cols.isWhole() && end == rows.first+rows.count {
		return data[rows.first*stride : end*stride]
	}
	out := make([]byte, rows.count*width)
	for row := rows.first; row < end; row++ {
		copy(out[(row-rows.first)*width:][:width], data[row*stride+cols.first*size:])
	}
	return out
}

// summed is a linear layer of which a rank has some columns, and so a term of the result.
type summed struct{ device.Linear }

// byVocab is an embedding or a head of which a rank has some rows.
type byVocab struct{ device.Linear }

// parallelOps hides tensor parallelism from a model: it follows each use of a
// split weight with the collective that makes the result whole.
type parallelOps struct {
	device.Operators
	rank device.Rank
	// term and logits hold the rank's own results.
	term, logits device.Tensor
	own          [1]device.Tensor
}

// operators returns those that the model computes with on dev.
func (s *Spec) operators(l *loader, dev device.Device, limits Limits) device.Operators {
	if l.place.Size == 1 {
		return dev
	}
	return &parallelOps{
		Operators: dev, rank: dev.(device.Rank),
		term: l.buffer(limits.MaxTokens, s.HiddenSize), logits: l.buffer(limits.MaxLogitsRows, l.vocab.count),
	}
}

func (o *parallelOps) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	term := o.term.Slice(0, out.Rows)
	o.Operators.Embed(term, table.(byVocab).Linear, tokens)
	o.rank.AllReduce(out, term)
}

func (o *parallelOps) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	switch w := w.(type) {
	case summed:
		o.own[0] = o.term.Slice(0, x.Rows)
		o.Operators.Linear(o.own[:], x, w.Linear)
		o.rank.AllReduce(out[0], o.own[0])
	case byVocab:
		o.own[0] = o.logits.Slice(0, x.Rows)
		o.Operators.Linear(o.own[:], x, w.Linear)
		o.rank.AllGather(out[0], o.own[0])
	default:
		o.Operators.Linear(out, x, w)
	}
}

package cpu

import (
	"errors"
	"math"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
)

const spanPages = spanLen / pageSlots

// attender computes softmax attention over pages, for ordinary and for latent layers.
//
// A query is one head of one token. Its positions are cut into spans at fixed
// multiples of spanLen. Each span gives a partial result that depends on nothing
// but the query and the cached keys and values, and the partials are merged from
// first to last. So it makes no difference to the bits which queries are
// computed together, or which thread takes which span.
type attender struct {
	dev *dev
	// The spec's HeadSize is that of queries and keys.
	spec      attention.Spec
	valueSize int
	layout    pageLayout
	reader    spanReader
	// group counts the query heads per KV head, and taskTokens is the most
	// tokens in a task.
	group, taskTokens int
	numBlocks         int
	scratch           []scratch
	plan              plan

	// out and q have a row for each token that the plan's tasks cover.
	out, q kernel.Matrix
	// sinks has a logit for each head, or is nil.
	sinks []float32
}

// spanReader is the part of a backend that knows how its cache is laid out.
type spanReader interface {
	// readSpan returns the pages of a span of the plan's task at index, and sets s.ahead.
	readSpan(s *scratch, index, span int) kernel.Pages
}

// allocate completes an attender that has its device, spec and valueSize.
func (b *attender) allocate(reader spanReader) error {
	b.reader, b.layout = reader, newPageLayout(b.dev.cacheType(), b.spec.HeadSize, b.valueSize)
	b.group = b.spec.Heads / b.spec.KVHeads
	b.taskTokens = max(1, groupRows/b.group)
	b.scratch = make([]scratch, b.dev.pool.Threads())
	for i := range b.scratch {
		if err := b.scratch[i].allocate(b); err != nil {
			return err
		}
	}
	return b.plan.allocate(b)
}

// attend runs the plan's tasks.
func (b *attender) attend() {
	b.dev.pool.Run((*attendJob)(b), len(b.plan.tasks))
	b.dev.pool.Run((*mergeJob)(b), len(b.plan.merges))
}

// A partial is the attention of one query over some of its positions, before
// the division: a row with the weighted sum of their values, padded, and then
// these two numbers.
const (
	peakAt = iota // The highest score.
	sumAt         // The sum of the weights, each of which is exp(score - peak).
)

// scratch is one worker's memory.
type scratch struct {
	// queries holds a task's queries, scaled. total holds their partials so
	// far, and latest those of one span.
	queries, total, latest kernel.Matrix
	// scores holds one tile of queries against one span.
	scores kernel.Matrix
	// offsets lists a span's pages, and gathered holds them if they are copies.
	offsets  [spanPages]int
	gathered []byte
	// rows lists the rows of a latent cache that make up one of those pages.
	rows [pageSlots]int
	// ahead lists what to prefetch during the span: first for its scores, then
	// for its values.
	ahead [2][spanPages]int
	// key and value hold one head on its way into the cache.
	key, value []byte
}

func (s *scratch) allocate(b *attender) error {
	queries, head := b.taskTokens*b.group, b.layout.padded*b.layout.dtype.Size()
	var errs [7]error
	s.queries, errs[0] = b.dev.newMatrix(queries, b.spec.HeadSize)
	s.total, errs[1] = b.newPartials(queries)
	s.latest, errs[2] = b.newPartials(queries)
	s.scores, errs[3] = b.dev.newMatrix(kernel.TileRows, spanLen)
	s.gathered, errs[4] = b.dev.sparse.Bytes(spanPages * b.layout.bytes())
	s.key, errs[5] = b.dev.sparse.Bytes(head)
	s.value, errs[6] = b.dev.sparse.Bytes(head)
	return errors.Join(errs[:]...)
}

// newPartials gives the two numbers a panel's width, so that rows stay aligned.
func (b *attender) newPartials(rows int) (kernel.Matrix, error) {
	return b.dev.newMatrix(rows, b.layout.padded+kernel.PanelCols)
}

// attendJob runs the plan's tasks.
type attendJob attender

func (j *attendJob) Do(worker, index int) {
	b, s, t := (*attender)(j), &j.scratch[worker], &j.plan.tasks[index]
	for i := range t.tokens * b.group {
		b.dev.kernels.Scale(s.queries.Row(i), b.head(b.q, t, i), b.spec.Scale)
	}
	if t.span != wholeTask {
		b.attendSpan(b.plan.partialsOf(t, b.group, t.span), s, index, t.span)
		return
	}
	for span := t.firstSpan(); span < t.endSpan(); span++ {
		b.attendSpan(s.latest, s, index, span)
		b.merge(s.total, s.latest, t, span)
	}
	b.finish(s.total, t)
}

// mergeJob completes the tasks that were shared out by span.
type mergeJob attender

func (j *mergeJob) Do(worker, index int) {
	b, total, t := (*attender)(j), j.scratch[worker].total, &j.plan.merges[index]
	for span := t.firstSpan(); span < t.endSpan(); span++ {
		b.merge(total, b.plan.partialsOf(t, b.group, span), t, span)
	}
	b.finish(total, t)
}

// head returns the part of m that belongs to query i of a task.
func (b *attender) head(m kernel.Matrix, t *task, i int) []float32 {
	size := m.Cols / b.spec.Heads
	return m.Row(t.token + i/b.group)[(t.kvHead*b.group+i%b.group)*size:][:size]
}

// visible returns the first position that query i of a task reads, and one past the last.
func (b *attender) visible(t *task, i int) (first, end int) {
	position := t.position + i/b.group
	return b.spec.FirstVisible(position), position + 1
}

// queriesIn returns the first of a task's queries that reads from a span, and one past the last.
func (b *attender) queriesIn(t *task, span int) (from, end int) {
	tokens := t.tokens
	if b.spec.Window > 0 {
		tokens = min(tokens, (span+1)*spanLen+b.spec.Window-1-t.position)
	}
	return max(0, span*spanLen-t.position) * b.group, tokens * b.group
}

// extent is the positions that a query reads in a span, counted from [task.start].
type extent struct{ from, to int }

// attendSpan writes to out the partials of the queries that read from a span.
func (b *attender) attendSpan(out kernel.Matrix, s *scratch, index, span int) {
	t := &b.plan.tasks[index]
	pages, start := b.reader.readSpan(s, index, span), t.start(span)
	for from, end := b.queriesIn(t, span); from < end; {
		rows := (end - from) / ceilDiv(end-from, kernel.TileRows)
		var extents [kernel.TileRows]extent
		for i := range rows {
			first, end := b.visible(t, from+i)
			extents[i] = extent{max(first, start) - start, min(end, t.reach(span)) - start}
		}
		b.attendTile(out.Slice(from, from+rows), s.queries.Slice(from, from+rows), s, pages, extents[:rows])
		from += rows
	}
}

// slot returns where a position of a task's request is cached.
func (b *attender) slot(t *task, position int) int {
	if t.chosen != nil {
		position = int(t.chosen[position])
	}
	size := b.spec.BlockSize
	return int(b.plan.step.Blocks(t.request)[position/size])*size + position%size
}

// attendTile writes the partials of a few queries. Neither end of their extents decreases.
func (b *attender) attendTile(out, queries kernel.Matrix, s *scratch, pages kernel.Pages, extents []extent) {
	kernels, rows, scores := b.dev.kernels, len(extents), s.scores.Slice(0, len(extents))
	keys, first := pages, extents[0].from/pageSlots
	keys.Offsets, keys.Ahead = pages.Offsets[first:], s.ahead[0][first:]
	kernels.Scores(scores.Columns(first*pageSlots, ceilDiv(extents[rows-1].to, pageSlots)*pageSlots), queries, keys)
	for i, e := range extents {
		sums, numbers := out.Row(i)[:b.layout.padded], out.Row(i)[b.layout.padded:]
		clear(sums)
		numbers[peakAt], numbers[sumAt] = kernels.Softmax(scores.Row(i)[e.from:e.to])
	}
	// A weight of zero would not hide a NaN, so no query is multiplied by a value outside
	// its extent. Each stretch of positions goes to the rows top to bottom-1 that read it.
	for at, top, bottom := extents[0].from, 0, 0; top < rows; {
		for bottom < rows && extents[bottom].from <= at {
			bottom++
		}
		to := extents[top].to
		if bottom < rows {
			to = min(to, extents[bottom].from)
		}
		if at%pageSlots != 0 {
			to = min(to, at-at%pageSlots+pageSlots)
		}
		pages.Ahead = s.ahead[1][at/pageSlots:]
		b.addValues(out.Slice(top, bottom), scores.Slice(top, bottom), pages, at, to)
		for at = to; top < rows && extents[top].to <= at; {
			top++
		}
	}
}

// addValues adds the weighted values of positions from to to-1, which must start
// a page or lie within one.
func (b *attender) addValues(out, weights kernel.Matrix, pages kernel.Pages, from, to int) {
	pages.Data, pages.Offsets = pages.Data[b.layout.valuesAt(from%pageSlots, 0):], pages.Offsets[from/pageSlots:]
	b.dev.kernels.Values(out.Columns(0, b.layout.padded), weights.Columns(from, to), pages)
}

// merge adds the partials of a span to those of the spans before it. Whichever
// has the lower peak is scaled down to the other's.
func (b *attender) merge(total, latest kernel.Matrix, t *task, span int) {
	n := b.layout.padded
	for i, end := b.queriesIn(t, span); i < end; i++ {
		out, high, low := total.Row(i), total.Row(i), latest.Row(i)
		if first, _ := b.visible(t, i); first >= span*spanLen {
			copy(out, low)
			continue
		}
		if low[n+peakAt] > high[n+peakAt] {
			high, low = low, high
		}
		factor := float32(math.Exp(float64(low[n+peakAt] - high[n+peakAt])))
		b.dev.kernels.Blend(out, high[:n], low, factor)
		out[n+peakAt], out[n+sumAt] = high[n+peakAt], high[n+sumAt]+factor*low[n+sumAt]
	}
}

// finish divides a task's partials, which now cover every position, into the result.
func (b *attender) finish(total kernel.Matrix, t *task) {
	for i := range t.tokens * b.group {
		partial, numbers := total.Row(i), total.Row(i)[b.layout.padded:]
		sum := numbers[sumAt]
		if b.sinks != nil {
			sum += float32(math.Exp(float64(b.sinks[t.kvHead*b.group+i%b.group] - numbers[peakAt])))
		}
		b.dev.kernels.Scale(b.head(b.out, t, i), partial[:b.valueSize], 1/sum)
	}
}

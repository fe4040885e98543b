package cpu

import (
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
)

const (
	// spanLen is the positions in a span. Changing it changes the results' bits.
	spanLen = 256
	// tasksPerThread is how finely a step is cut, where it can be, so that the
	// threads finish together.
	tasksPerThread = 4
	// partialsPerThread bounds the memory for tasks that are shared out by span.
	partialsPerThread = 4096
	// wholeTask is the span of a task that covers them all.
	wholeTask = -1
)

// task is the queries of some neighbouring tokens of a request that read one KV
// head: token by token, and within a token head by head.
type task struct {
	request, kvHead int
	// token is the first token's row in the step, and position its place in
	// the request.
	token, position, tokens int
	// span is the one span to compute, or wholeTask.
	span int
	// partials is the row of [plan.partials] for the first query of span 0.
	partials int
}

// length returns how many positions the last token reads.
func (t *task) length() int { return t.position + t.tokens }

func (t *task) spans() int { return ceilDiv(t.length(), spanLen) }

// plan is a step cut into tasks.
type plan struct {
	step *attention.CommonMetadata
	// valid says that the step stays within the cache.
	valid bool
	tasks []task
	// merges lists the tasks that were shared out by span, whose results wait
	// in the first used rows of partials.
	merges   []task
	partials kernel.Matrix
	used     int
}

func (p *plan) allocate(b *backend) (err error) {
	p.partials, err = b.newPartials(partialsPerThread * b.dev.pool.Threads())
	// Enough for any decode step, however its sequences grow.
	whole := b.spec.MaxNumSeqs * b.spec.KVHeads
	p.tasks, p.merges = make([]task, 0, whole+p.partials.Rows/b.group), make([]task, 0, whole)
	return err
}

func (p *plan) build(b *backend, step *attention.CommonMetadata) {
	p.step, p.tasks, p.merges, p.used = step, p.tasks[:0], p.merges[:0], 0
	p.valid = true
	work := 0
	for i := range step.NumActualReqs {
		length := int(step.SeqLens[i])
		p.valid = p.valid && b.dev.inRange("block", step.Blocks(i)[:ceilDiv(length, step.BlockSize)], b.numBlocks)
		work += int(step.QueryStartLoc[i+1]-step.QueryStartLoc[i]) * length * b.spec.KVHeads
	}
	if threads := b.dev.pool.Threads(); threads > 1 {
		work /= tasksPerThread * threads
	}
	for i := range step.NumActualReqs {
		first, end := int(step.QueryStartLoc[i]), int(step.QueryStartLoc[i+1])
		for head := range b.spec.KVHeads {
			for token := first; token < end; token += b.taskTokens {
				p.add(task{
					request: i, kvHead: head, span: wholeTask,
					token: token, position: int(step.Positions[token]), tokens: min(b.taskTokens, end-token),
				}, b.group, work)
			}
		}
	}
}

// add appends a task, span by span if it has more work than limit.
func (p *plan) add(t task, group, limit int) {
	rows := t.spans() * t.tokens * group
	if t.spans() == 1 || t.tokens*t.length() <= limit || p.used+rows > p.partials.Rows {
		p.tasks = append(p.tasks, t)
		return
	}
	t.partials = p.used
	p.used += rows
	p.merges = append(p.merges, t)
	for span := range t.spans() {
		t.span = span
		p.tasks = append(p.tasks, t)
	}
}

// partialsOf returns where one span of a shared-out task leaves its results.
func (p *plan) partialsOf(t *task, group, span int) kernel.Matrix {
	queries := t.tokens * group
	return p.partials.Slice(t.partials+span*queries, t.partials+(span+1)*queries)
}

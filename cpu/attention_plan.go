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
	// token is the first token's row among the queries, and position its place in
	// the request.
	token, position, tokens int
	// first is the first position that the first token reads.
	first int
	// chosen, unless it is nil, lists the only positions that the task's one token attends
	// to. The task's own positions are then indices into the list.
	chosen []int32
	// span is the one span to compute, or wholeTask.
	span int
	// partials is the row of [plan.partials] for the first query of the first span.
	partials int
}

// end returns one past the last position that the last token reads.
func (t *task) end() int { return t.position + t.tokens }

func (t *task) firstSpan() int { return t.first / spanLen }

func (t *task) endSpan() int { return ceilDiv(t.end(), spanLen) }

// start returns the first position of the first page that the task reads in a span.
func (t *task) start(span int) int { return max(span*spanLen, t.first/pageSlots*pageSlots) }

// reach returns one past the last position that the task reads in a span.
func (t *task) reach(span int) int { return min((span+1)*spanLen, t.end()) }

// plan is a step cut into tasks.
type plan struct {
	step *attention.CommonMetadata
	// valid says that the step stays within the cache.
	valid bool
	// choices is empty unless the attention is sparse.
	choices choices
	tasks   []task
	// merges lists the tasks that were shared out by span, whose results wait
	// in the first used rows of partials.
	merges   []task
	partials kernel.Matrix
	used     int
}

func (p *plan) allocate(b *attender) (err error) {
	p.partials, err = b.newPartials(partialsPerThread * b.dev.pool.Threads())
	whole := (b.spec.MaxNumSeqs + b.spec.MaxNumBatchedTokens/b.taskTokens) * b.spec.KVHeads
	p.tasks, p.merges = make([]task, 0, whole+p.partials.Rows/b.group), make([]task, 0, whole)
	return err
}

// begin checks a step's blocks.
func (p *plan) begin(b *attender, step *attention.CommonMetadata) {
	p.step, p.valid = step, true
	for i := range step.NumActualReqs {
		tokens, end := int(step.QueryStartLoc[i+1]-step.QueryStartLoc[i]), int(step.SeqLens[i])
		first := b.spec.FirstVisible(end - tokens)
		p.valid = p.valid && b.dev.inRange("block", step.Blocks(i)[first/step.BlockSize:ceilDiv(end, step.BlockSize)], b.numBlocks)
	}
}

// tokensOf returns the first of a request's tokens that lies in a range, and one past the last.
func (p *plan) tokensOf(request, from, to int) (first, end int) {
	return max(from, int(p.step.QueryStartLoc[request])), min(to, int(p.step.QueryStartLoc[request+1]))
}

// cut makes the tasks for the step's tokens from to to-1.
func (p *plan) cut(b *attender, from, to int) {
	p.tasks, p.merges, p.used = p.tasks[:0], p.merges[:0], 0
	limit := p.taskWork(b, from, to)
	for i := range p.step.NumActualReqs {
		for head := range b.spec.KVHeads {
			for token, end := p.tokensOf(i, from, to); token < end; {
				position := int(p.step.Positions[token])
				t := task{
					request: i, kvHead: head, span: wholeTask, first: b.spec.FirstVisible(position),
					token: token - from, position: position, tokens: min(b.taskTokens, end-token),
				}
				p.choices.narrow(&t, token)
				p.add(t, b.group, limit)
				token += t.tokens
			}
		}
	}
}

// taskWork returns the most work that a task should have, as its tokens times its positions.
func (p *plan) taskWork(b *attender, from, to int) (work int) {
	for i := range p.step.NumActualReqs {
		if first, end := p.tokensOf(i, from, to); first < end {
			last := int(p.step.Positions[end-1])
			work += (end - first) * p.choices.limit(last+1-b.spec.FirstVisible(last)) * b.spec.KVHeads
		}
	}
	if threads := b.dev.pool.Threads(); threads > 1 {
		work /= tasksPerThread * threads
	}
	return work
}

// add appends a task, span by span if it has more work than limit.
func (p *plan) add(t task, group, limit int) {
	spans := t.endSpan() - t.firstSpan()
	rows := spans * t.tokens * group
	if spans == 1 || t.tokens*(t.end()-t.first) <= limit || p.used+rows > p.partials.Rows {
		p.tasks = append(p.tasks, t)
		return
	}
	t.partials = p.used
	p.used += rows
	p.merges = append(p.merges, t)
	for t.span = t.firstSpan(); t.span < t.endSpan(); t.span++ {
		p.tasks = append(p.tasks, t)
	}
}

// partialsOf returns where one span of a shared-out task leaves its results.
func (p *plan) partialsOf(t *task, group, span int) kernel.Matrix {
	queries := t.tokens * group
	top := t.partials + (span-t.firstSpan())*queries
	return p.partials.Slice(top, top+queries)
}

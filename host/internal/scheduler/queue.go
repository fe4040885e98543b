package scheduler

import (
	"cmp"
	"container/list"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// call is the sequences that were asked for together. Calls share the batch, so
// that one with a thousand samples does not shut out those that come after it.
type call struct {
	callKey
	waiting list.List     // of *sequence, oldest first
	queued  *list.Element // its place in the queue, while it has waiting sequences
	// open counts its unfinished sequences, running those that run, and admitted
	// those that have started since it last went to the back.
	open, running, admitted int
}

// callKey tells calls apart. Sequences of different priorities are in different calls.
type callKey struct {
	id       plugin.RequestID
	priority int64
}

// queue holds the waiting sequences, lowest priority value first. The calls of one
// priority are served in order of arrival, except that each goes to the back after
// share sequences, and is passed over while it runs as many.
type queue struct {
	share  int
	calls  map[callKey]*call
	levels []*level // sorted by priority
	// base counts the waiting sequences that have no adapter.
	base int
}

// level lists the calls of one priority that have waiting sequences. It is never empty.
type level struct {
	priority int64
	order    list.List // of *call
}

func (q *queue) findLevel(priority int64) (int, bool) {
	return slices.BinarySearchFunc(q.levels, priority, func(l *level, p int64) int { return cmp.Compare(l.priority, p) })
}

// orderOf returns the list in which a call waits, which it makes if need be.
func (q *queue) orderOf(c *call) *list.List {
	i, found := q.findLevel(c.priority)
	if !found {
		q.levels = slices.Insert(q.levels, i, &level{priority: c.priority})
	}
	return &q.levels[i].order
}

// add queues a new sequence.
func (q *queue) add(seq *sequence) {
	key := callKey{cmp.Or(seq.Call, seq.ID), seq.Priority}
	if q.calls[key] == nil {
		q.calls[key] = &call{callKey: key}
	}
	c := q.calls[key]
	c.open++
	seq.call, seq.queued = c, c.waiting.PushBack(seq)
	q.count(seq, 1)
	if c.queued == nil {
		c.queued = q.orderOf(c).PushBack(c)
	}
}

// putBack queues a sequence that has run, in its order of arrival.
func (q *queue) putBack(seq *sequence) {
	c := seq.call
	seq.queued = insert(&c.waiting, seq, func(other *sequence) bool { return other.ID > seq.ID })
	q.count(seq, 1)
	if c.queued == nil {
		c.queued = insert(q.orderOf(c), c, func(other *call) bool { return other.id > c.id })
	}
}

func (q *queue) count(seq *sequence, n int) {
	if seq.Adapter == 0 {
		q.base += n
	}
}

// insert puts value before the first element of l that comes later.
func insert[T any](l *list.List, value T, later func(T) bool) *list.Element {
	for e := l.Front(); e != nil; e = e.Next() {
		if later(e.Value.(T)) {
			return l.InsertBefore(value, e)
		}
	}
	return l.PushBack(value)
}

// next returns the sequence to admit next, of those that may start, or nil.
func (q *queue) next(mayStart func(*sequence) bool) *sequence {
	for _, l := range q.levels {
		if seq := l.next(q.share, mayStart); seq != nil {
			return seq
		}
	}
	return nil
}

// nextOfBase is like next, among the sequences that have no adapter. It searches only if
// there is one, since a long queue may wait many steps for an adapter's turn.
func (q *queue) nextOfBase(mayStart func(*sequence) bool) *sequence {
	if q.base == 0 {
		return nil
	}
	return q.next(func(seq *sequence) bool { return mayStart(seq) && seq.Adapter == 0 })
}

func (l *level) next(share int, mayStart func(*sequence) bool) (seq *sequence) {
	for e := l.order.Front(); e != nil; e = e.Next() {
		c := e.Value.(*call)
		if first := c.first(mayStart); first != nil && c.running < share {
			return first
		} else if seq == nil {
			seq = first
		}
	}
	return seq
}

func (c *call) first(mayStart func(*sequence) bool) *sequence {
	for e := c.waiting.Front(); e != nil; e = e.Next() {
		if seq := e.Value.(*sequence); mayStart(seq) {
			return seq
		}
	}
	return nil
}

// start takes a sequence out of the queue, if it is there, to run.
func (q *queue) start(seq *sequence) {
	q.remove(seq)
	c := seq.call
	if c.admitted++; c.admitted >= q.share && c.queued != nil {
		c.admitted = 0
		q.orderOf(c).MoveToBack(c.queued)
	}
}

// finish forgets a sequence.
func (q *queue) finish(seq *sequence) {
	q.remove(seq)
	if seq.call.open--; seq.call.open == 0 {
		delete(q.calls, seq.call.callKey)
	}
}

func (q *queue) remove(seq *sequence) {
	if seq.queued == nil {
		return
	}
	c := seq.call
	c.waiting.Remove(seq.queued)
	q.count(seq, -1)
	if seq.queued = nil; c.waiting.Len() > 0 {
		return
	}
	i, _ := q.findLevel(c.priority)
	q.levels[i].order.Remove(c.queued)
	if c.queued = nil; q.levels[i].order.Len() == 0 {
		q.levels = slices.Delete(q.levels, i, i+1)
	}
}

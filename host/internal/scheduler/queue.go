package scheduler

import (
	"container/list"

	"github.com/belay-engine/belay/plugin"
)

// call is the sequences that were asked for together. Calls share the batch, so
// that one with a thousand samples does not shut out those that come after it.
type call struct {
	id      plugin.RequestID
	waiting list.List     // of *sequence, oldest first
	queued  *list.Element // its place in the queue, while it has waiting sequences
	// open counts its unfinished sequences, running those that run, and admitted
	// those that have started since it last went to the back.
	open, running, admitted int
}

// queue holds the waiting sequences. Calls are served in order of arrival, except
// that each goes to the back after share sequences, and is passed over while it
// runs as many.
type queue struct {
	share int
	calls map[plugin.RequestID]*call
	order list.List // of the *call that have waiting sequences
}

// add queues a new sequence.
func (q *queue) add(seq *sequence) {
	id := seq.Call
	if id == 0 {
		id = seq.ID
	}
	if q.calls[id] == nil {
		q.calls[id] = &call{id: id}
	}
	c := q.calls[id]
	c.open++
	seq.call, seq.queued = c, c.waiting.PushBack(seq)
	if c.queued == nil {
		c.queued = q.order.PushBack(c)
	}
}

// putBack queues a sequence that has run, in its order of arrival.
func (q *queue) putBack(seq *sequence) {
	c := seq.call
	seq.queued = insert(&c.waiting, seq, func(other *sequence) bool { return other.ID > seq.ID })
	if c.queued == nil {
		c.queued = insert(&q.order, c, func(other *call) bool { return other.id > c.id })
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

// next returns the sequence to admit next, or nil.
func (q *queue) next() (seq *sequence) {
	for e := q.order.Front(); e != nil; e = e.Next() {
		c := e.Value.(*call)
		if first := c.firstUnpaused(); first != nil && c.running < q.share {
			return first
		} else if seq == nil {
			seq = first
		}
	}
	return seq
}

func (c *call) firstUnpaused() *sequence {
	for e := c.waiting.Front(); e != nil; e = e.Next() {
		if seq := e.Value.(*sequence); !seq.paused {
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
		q.order.MoveToBack(c.queued)
	}
}

// finish forgets a sequence.
func (q *queue) finish(seq *sequence) {
	q.remove(seq)
	if seq.call.open--; seq.call.open == 0 {
		delete(q.calls, seq.call.id)
	}
}

func (q *queue) remove(seq *sequence) {
	if seq.queued == nil {
		return
	}
	c := seq.call
	c.waiting.Remove(seq.queued)
	if seq.queued = nil; c.waiting.Len() == 0 {
		q.order.Remove(c.queued)
		c.queued = nil
	}
}

package batch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// Answers wait in memory for those before them. No request starts while
	// windowFactor times the concurrency are unwritten, or they take maxHeldBytes.
	windowFactor = 8
	maxHeldBytes = 256 << 20

	// While the handler has none of the job's requests, a refused one is sent again
	// after a pause that doubles from minPause to maxPause. The job stops once the
	// pauses add up to maxIdle.
	minPause, maxPause = 10 * time.Millisecond, time.Second
	maxIdle            = 10 * time.Minute
)

// task is a request on its way. Its worker owns output, failed and err until it
// sends the task to window.finished.
type task struct {
	output []byte
	failed bool
	err    error

	call     call
	done     bool
	held     int // bytes of the request, and later of the answer
	refusals int // window.refusals when it was last sent
}

// window holds the requests that have been read and are not yet written.
//
// It finds out how many requests a handler that answers 429 can take, as TCP
// does for a link. A refusal lowers the limit to the requests that still run, so
// the earliest refused one is sent again when one of those ends. If it is refused
// again, the limit falls further, until there is room for it. The limit rises by
// one with each answer to a request that was sent after the last refusal.
type window struct {
	caller      caller
	concurrency int
	finished    chan *task
	workers     sync.WaitGroup

	tasks, refused   []*task // both in the input's order
	held             int
	running, samples int // in the handler
	limit            int // on running
	refusals         int
	idle             time.Duration // spent with nothing running since the last answer
}

func newWindow(c caller, concurrency int) *window {
	return &window{caller: c, concurrency: concurrency, limit: concurrency, finished: make(chan *task, concurrency)}
}

func (w *window) canSend() bool { return w.running < w.limit && w.samples < w.concurrency }

// hasRoom reports whether a further line may be added.
func (w *window) hasRoom() bool {
	return w.canSend() && len(w.tasks) < windowFactor*w.concurrency && w.held < maxHeldBytes
}

func (w *window) add(ctx context.Context, l line) {
	t := &task{call: newCall(l), held: len(l.text)}
	w.tasks = append(w.tasks, t)
	w.held += t.held
	w.send(ctx, t)
}

// retry sends as many of the refused requests as there is room for.
func (w *window) retry(ctx context.Context) {
	for len(w.refused) > 0 && w.canSend() {
		w.send(ctx, w.refused[0])
		w.refused = w.refused[1:]
	}
}

func (w *window) send(ctx context.Context, t *task) {
	w.running++
	w.samples += t.call.samples
	t.refusals = w.refusals
	w.workers.Go(func() {
		var r result
		if r, t.err = w.caller.answer(ctx, t.call); t.err == nil {
			t.failed = r.failed()
			t.output, t.err = r.encode()
		}
		w.finished <- t
	})
}

// await waits for a request to end, but for no more than maxPause. An error
// means that the run cannot go on.
func (w *window) await() error {
	pause := maxPause
	if w.running == 0 {
		if w.idle >= maxIdle {
			first := w.refused[0]
			return fmt.Errorf("line %d has been turned away for %v: %w", first.call.number, maxIdle, first.err)
		}
		pause = min(max(w.idle, minPause), maxPause)
		w.idle += pause
	}
	select {
	case t := <-w.finished:
		return w.settle(t)
	case <-time.After(pause):
		// The handler's other clients may have made room.
		w.limit++
		return nil
	}
}

func (w *window) settle(t *task) error {
	w.running--
	w.samples -= t.call.samples
	switch {
	case errors.Is(t.err, errBusy):
		w.limit = w.running
		w.refusals++
		i, _ := slices.BinarySearchFunc(w.refused, t, func(a, b *task) int { return a.call.number - b.call.number })
		w.refused = slices.Insert(w.refused, i, t)
		return nil
	case t.err != nil:
		return t.err
	case t.refusals == w.refusals:
		w.limit++
	}
	w.idle = 0
	w.held += len(t.output) - t.held
	t.done, t.held, t.call = true, len(t.output), call{}
	return nil
}

// pop removes and returns the first task if it is done.
func (w *window) pop() *task {
	if len(w.tasks) == 0 || !w.tasks[0].done {
		return nil
	}
	t := w.tasks[0]
	w.tasks[0], w.tasks = nil, w.tasks[1:]
	w.held -= t.held
	return t
}

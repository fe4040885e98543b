package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/belay-engine/belay/internal/progress"
)

const (
	defaultConcurrency = 256
	// Answers wait in memory for those before them. No request starts while
	// windowFactor times the concurrency are unwritten, or they take maxHeldBytes.
	windowFactor = 8
	maxHeldBytes = 256 << 20
)

// Options says how to run a job.
type Options struct {
	// Concurrency is the most requests in the handler at once; 256 by default.
	Concurrency int
	// Seed, if set, gives each request without a seed one that depends only on
	// this and on the request's text and position, so that any run repeats.
	Seed *int64
	// Progress receives the progress; by default nobody does.
	Progress io.Writer
}

// Run answers the requests that have no answer yet; call it once. A request that
// fails gets a line with its error, and the rest go on. If ctx ends or the
// handler becomes unavailable, Run returns an error and leaves the unfinished
// requests without a line, so that resuming runs them.
func (j *Job) Run(ctx context.Context, handler http.Handler, opts Options) (err error) {
	if opts.Concurrency < 0 {
		return fmt.Errorf("the concurrency is %d, but cannot be negative", opts.Concurrency)
	}
	if j.lock != nil {
		if err := j.out.Truncate(j.kept); err != nil {
			return err
		}
		defer func() { err = cmp.Or(err, j.out.Sync()) }()
	}
	bar := progress.Start(cmp.Or(opts.Progress, io.Discard), "requests", j.counts.Total-j.counts.Done)
	defer bar.Stop()

	concurrency := cmp.Or(opts.Concurrency, defaultConcurrency)
	w := window{handler: handler, seed: opts.Seed, concurrency: concurrency, finished: make(chan *task, concurrency)}
	defer w.workers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for j.counts.Done < j.counts.Total {
		for w.hasRoom() && j.counts.Done+len(w.tasks) < j.counts.Total {
			l, err := j.lines.next()
			if errors.Is(err, io.EOF) {
				return errors.New("the input has become shorter during the run")
			} else if err != nil {
				return err
			}
			w.start(ctx, l)
		}
		if err := w.awaitOne(); err != nil {
			return err
		}
		for t := w.pop(); t != nil; t = w.pop() {
			if _, err := j.out.Write(t.output); err != nil {
				return err
			}
			j.counts.add(t.failed)
			bar.Increment()
		}
	}
	return nil
}

// task is a request on its way. Its worker owns output, failed and err until it
// sends the task to window.finished.
type task struct {
	output []byte
	failed bool
	err    error

	done bool
	held int
}

// window holds the requests that have started and are not yet written, in order.
type window struct {
	handler     http.Handler
	seed        *int64
	concurrency int
	finished    chan *task
	workers     sync.WaitGroup

	tasks         []*task
	running, held int
}

func (w *window) hasRoom() bool {
	return w.running < w.concurrency && len(w.tasks) < windowFactor*w.concurrency && w.held < maxHeldBytes
}

func (w *window) start(ctx context.Context, l line) {
	t := &task{held: len(l.text)}
	w.tasks = append(w.tasks, t)
	w.running++
	w.held += t.held
	w.workers.Go(func() {
		var r result
		if r, t.err = answer(ctx, w.handler, l, w.seed); t.err == nil {
			t.failed = r.failed()
			t.output, t.err = r.encode()
		}
		w.finished <- t
	})
}

func (w *window) awaitOne() error {
	t := <-w.finished
	w.running--
	w.held += len(t.output) - t.held
	t.done, t.held = true, len(t.output)
	return t.err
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

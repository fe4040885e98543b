package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/belay-engine/belay/internal/progress"
)

const defaultConcurrency = 256

// Options says how to run a job.
type Options struct {
	// Concurrency bounds the work in the handler: no request starts while this
	// many samples are there. A request has n samples for each of its prompts.
	// The default is 256.
	Concurrency int
	// Seed, if set, gives each request without a seed one that depends only on
	// this and on the request's text and position, so that any run repeats.
	Seed *int64
	// Settings names whatever decides the answers besides the requests, such as
	// a digest of the weights. Each line records them, and a job does not resume
	// lines that record others. Where either side has none, the lines must name a
	// model that the handler lists at /v1/models.
	Settings map[string]string
	// Progress receives the progress; by default nobody does.
	Progress io.Writer
}

// Run answers the requests that have no answer yet; call it once. A request that
// fails gets a line with its error, and the rest go on. One that the handler
// turns away with 429 waits and is sent again.
//
// Run returns an error if ctx ends, the handler becomes unavailable, or the
// output is deleted, replaced or truncated. The unfinished requests then have no
// line, so that resuming runs them. If the output's answers are another model's,
// the error wraps [ErrOtherModel] and the output is unchanged.
func (j *Job) Run(ctx context.Context, handler http.Handler, opts Options) (err error) {
	if opts.Concurrency < 0 {
		return fmt.Errorf("the concurrency is %d, but cannot be negative", opts.Concurrency)
	}
	if err := j.checkOrigins(ctx, handler, opts.Settings); err != nil {
		return err
	}
	if err := j.out.trim(); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, j.out.sync()) }()
	if j.counts.Done == j.counts.Total {
		return nil
	}
	bar := progress.Start(cmp.Or(opts.Progress, io.Discard), "requests", j.counts.Total-j.counts.Done)
	defer bar.Stop()

	w := newWindow(caller{handler, opts.Seed, opts.Settings}, cmp.Or(opts.Concurrency, defaultConcurrency))
	defer w.workers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for j.counts.Done < j.counts.Total {
		if err := j.fill(ctx, w); err != nil {
			return err
		}
		stopped := w.await()
		for t := w.pop(); t != nil; t = w.pop() {
			if err := j.out.append(t.output); err != nil {
				return err
			}
			j.counts.add(t.failed)
			bar.Increment()
		}
		if err := cmp.Or(j.out.check(), stopped); err != nil {
			return err
		}
	}
	return nil
}

// fill starts as many requests as the window has room for, the earliest first.
func (j *Job) fill(ctx context.Context, w *window) error {
	w.retry(ctx)
	for w.hasRoom() && j.counts.Done+len(w.tasks) < j.counts.Total {
		l, err := j.lines.next()
		if errors.Is(err, io.EOF) {
			return errors.New("the input has become shorter during the run")
		} else if err != nil {
			return err
		}
		w.add(ctx, l)
	}
	return nil
}

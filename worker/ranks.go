package worker

import (
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/belay-engine/belay/plugin"
)

// ranks holds a goroutine for each device, locked to its thread.
type ranks struct {
	jobs    []chan func(rank int) error
	results chan outcome
	// pending counts the results of a failed call that have not been taken.
	pending int
	running sync.WaitGroup
}

type outcome struct {
	rank int
	err  error
}

func startRanks(size int) *ranks {
	r := &ranks{results: make(chan outcome, size)}
	for rank := range size {
		jobs := make(chan func(int) error, 1)
		r.jobs = append(r.jobs, jobs)
		r.running.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for job := range jobs {
				r.results <- outcome{rank, job(rank)}
			}
		})
	}
	return r
}

// each runs job on every rank at once. It returns a refusal only if all refuse.
// Any other error it returns as soon as it comes, since the other ranks may be
// waiting for the one that failed.
func (r *ranks) each(job func(rank int) error) error {
	r.settle()
	for _, jobs := range r.jobs {
		jobs <- job
	}
	var refused outcome
	refusals := 0
	for r.pending = len(r.jobs); r.pending > 0; {
		o := <-r.results
		r.pending--
		if errors.Is(o.err, plugin.ErrRefused) {
			refused = o
			refusals++
		} else if o.err != nil {
			return fmt.Errorf("rank %d: %w", o.rank, o.err)
		}
	}
	if refusals > 0 && refusals < len(r.jobs) {
		return fmt.Errorf("rank %d: %w", refused.rank, fatal(refused.err))
	}
	return refused.err
}

// settle waits for the ranks that are still in the last call.
func (r *ranks) settle() {
	for ; r.pending > 0; r.pending-- {
		<-r.results
	}
}

// stop ends the goroutines, once they are done.
func (r *ranks) stop() {
	for _, jobs := range r.jobs {
		close(jobs)
	}
	r.running.Wait()
}

// fatal returns err without the mark of a refusal.
func fatal(err error) error {
	if !errors.Is(err, plugin.ErrRefused) {
		return err
	}
	return errors.New(err.Error())
}

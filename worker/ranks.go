package worker

import (
	"cmp"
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

// each runs job on every rank at once, and waits for all. It returns a refusal
// only if all refuse. With any other error it calls abort, unless that is nil,
// since the other ranks may be waiting for the one that failed.
func (r *ranks) each(job func(rank int) error, abort func(error)) (err error) {
	for _, jobs := range r.jobs {
		jobs <- job
	}
	fail := func(o outcome) {
		err = fmt.Errorf("rank %d: %w", o.rank, asFailure(o.err))
		if abort != nil {
			abort(err)
		}
	}
	var refused outcome
	refusals := 0
	for range r.jobs {
		switch o := <-r.results; {
		case errors.Is(o.err, plugin.ErrRefused):
			refused = o
			refusals++
		case o.err != nil && err == nil:
			fail(o)
		}
	}
	if err == nil && refusals > 0 && refusals < len(r.jobs) {
		fail(refused)
	}
	return cmp.Or(err, refused.err)
}

// stop ends the goroutines.
func (r *ranks) stop() {
	for _, jobs := range r.jobs {
		close(jobs)
	}
	r.running.Wait()
}

// asFailure returns an error with the text of err that is not a refusal.
func asFailure(err error) error {
	if !errors.Is(err, plugin.ErrRefused) {
		return err
	}
	return errors.New(err.Error())
}

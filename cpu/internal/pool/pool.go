// Package pool runs the tasks of one operator at a time on a fixed set of
// threads, with a hand-over of well under a microsecond.
package pool

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/belay-engine/belay/cpu/internal/numa"
)

const (
	// busyWait is how long a waiting thread keeps its core to itself. After
	// that it lets other threads run between its polls.
	busyWait = 30 * time.Microsecond
	// parkAfter is how long it polls before it sleeps.
	parkAfter = time.Millisecond
)

// Job is a set of independent tasks.
type Job interface {
	// Do runs one task. No two calls with the same worker run at once.
	Do(worker, task int)
}

// Pool is a set of workers, of which the goroutine that calls Run is number 0.
//
// Each worker is offered a run of neighbouring tasks, so that it reads memory in
// one stream. One that has finished its own takes others' from the far end, so
// nobody waits for a worker that is asleep or has lost its core, unless that
// worker is in the middle of a task. It turns to those on its own NUMA node first.
type Pool struct {
	workers []worker
	exited  sync.WaitGroup
	closed  atomic.Bool
	// release frees worker 0 from its node.
	release func()

	_ cpu.CacheLinePad
	// job may be read only by a worker that holds one of its tasks.
	job Job
	// round counts the jobs, and tells idle workers of a new one.
	round atomic.Uint64
	_     cpu.CacheLinePad
	// pending counts the tasks that have not been reported as done.
	pending atomic.Int64
	_       cpu.CacheLinePad
}

type worker struct {
	// offer holds the unclaimed tasks: the first in the upper half, and one
	// past the last in the lower.
	offer  atomic.Uint64
	parked atomic.Bool
	bell   chan struct{}
	// Workers from to to-1 share this one's node.
	from, to int
	_        cpu.CacheLinePad
}

// New returns a pool of that many workers, the caller included. It raises
// GOMAXPROCS to one more: a worker that polls would otherwise keep another from its
// task, or the process from receiving the next step while this one runs.
func New(threads int) *Pool { return NewPlaced(threads, nil) }

// NewPlaced is [New] with each worker bound to its node. That includes the calling
// goroutine, which must be the one that calls Run and Close.
func NewPlaced(threads int, placement *numa.Placement) *Pool {
	if threads >= runtime.GOMAXPROCS(0) {
		runtime.GOMAXPROCS(threads + 1)
	}
	p := &Pool{workers: make([]worker, threads), release: placement.Bind(0)}
	for i := range p.workers {
		p.workers[i].bell = make(chan struct{}, 1)
		p.workers[i].from, p.workers[i].to = placement.Neighbours(i, threads)
	}
	for i := 1; i < threads; i++ {
		p.exited.Go(func() {
			defer placement.Bind(i)()
			p.serve(i)
		})
	}
	return p
}

// Threads returns the number of workers.
func (p *Pool) Threads() int { return len(p.workers) }

// First returns the first of the tasks that Run offers to a worker, out of n. They
// end at the next worker's first. It is n or more if there are none.
func (p *Pool) First(worker, n int) int { return max(worker, worker*n/len(p.workers)) }

// Run does tasks 0 to n-1 of job, and returns when all are done. One goroutine
// at a time may call it.
func (p *Pool) Run(job Job, n int) {
	active := min(n, len(p.workers))
	if active <= 1 {
		Inline(job, n)
		return
	}
	p.job = job
	p.pending.Store(int64(n))
	for i := range active {
		p.workers[i].offer.Store(uint64(p.First(i, n))<<32 | uint64(p.First(i+1, n)))
	}
	p.round.Add(1)
	for i := 1; i < active; i++ {
		p.workers[i].wake()
	}
	p.work(0)
	p.workers[0].await(func() bool { return p.pending.Load() == 0 })
}

// Inline does tasks 0 to n-1 of a job that is too small to share, as worker 0.
func Inline(job Job, n int) {
	for task := range n {
		job.Do(0, task)
	}
}

// Close stops the workers and waits for them.
func (p *Pool) Close() {
	p.closed.Store(true)
	for i := range p.workers {
		p.workers[i].wake()
	}
	p.exited.Wait()
	p.release()
}

func (p *Pool) serve(id int) {
	var seen uint64
	for !p.closed.Load() {
		p.workers[id].await(func() bool { return p.round.Load() != seen || p.closed.Load() })
		seen = p.round.Load()
		p.work(id)
	}
}

// work does tasks until none is on offer.
func (p *Pool) work(id int) {
	var done int64
	from, to := p.workers[id].from, p.workers[id].to
	for i := range p.workers {
		// The order is this worker, the rest of its node, and then the other nodes.
		next := from + i
		if next < to {
			next = from + (id-from+i)%(to-from)
		}
		owner := &p.workers[next%len(p.workers)]
		for task, ok := owner.claim(i == 0); ok; task, ok = owner.claim(i == 0) {
			p.job.Do(id, task)
			done++
		}
	}
	if done > 0 && p.pending.Add(-done) == 0 && id != 0 {
		p.workers[0].wake()
	}
}

// claim takes the first or the last task on offer. A latecomer from an earlier
// job does no harm: whatever it takes is a task of the current one.
func (w *worker) claim(first bool) (task int, ok bool) {
	for {
		offer := w.offer.Load()
		from, to := int(offer>>32), int(uint32(offer))
		switch {
		case from == to:
			return 0, false
		case first && w.offer.CompareAndSwap(offer, offer+1<<32):
			return from, true
		case !first && w.offer.CompareAndSwap(offer, offer-1):
			return to - 1, true
		}
	}
}

// await returns once ready holds. Whoever makes it hold must then call wake.
func (w *worker) await(ready func() bool) {
	for !poll(ready) {
		w.parked.Store(true)
		if !ready() {
			<-w.bell
		}
		w.parked.Store(false)
	}
}

func (w *worker) wake() {
	if w.parked.Load() {
		select {
		case w.bell <- struct{}{}:
		default:
		}
	}
}

// poll reports whether ready came to hold within parkAfter.
func poll(ready func() bool) bool {
	var start time.Time
	for {
		for range 256 {
			if ready() {
				return true
			}
		}
		if start.IsZero() {
			start = time.Now()
		}
		switch waited := time.Since(start); {
		case waited > parkAfter:
			return false
		case waited > busyWait:
			yield()
		}
	}
}

package pool

import (
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/internal/numa"
	"github.com/belay-engine/belay/cpu/internal/numa/numatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type jobFunc func(worker, task int)

func (f jobFunc) Do(worker, task int) { f(worker, task) }

func TestEveryWorkerCanRunAtOnceBesideAnotherGoroutine(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	New(3).Close()
	assert.Equal(t, 4, runtime.GOMAXPROCS(0))
}

// The counters are plain, so the race detector checks the pool's ordering too.
func TestEveryTaskRunsOnce(t *testing.T) {
	for _, threads := range []int{1, 2, 5} {
		p := New(threads)
		perWorker, total := make([]int, threads), 0
		for round := range 500 {
			runs := make([]int, round%23)
			p.Run(jobFunc(func(worker, task int) {
				runs[task]++
				perWorker[worker]++
			}), len(runs))
			require.Equal(t, slices.Repeat([]int{1}, len(runs)), runs)
			total += len(runs)
		}
		p.Close()
		for _, n := range perWorker {
			total -= n
		}
		assert.Zero(t, total)
	}
}

func TestSharesAreNeighbouringAndNearlyEqual(t *testing.T) {
	p := New(3)
	defer p.Close()
	firsts := func(n int) []int { return []int{p.First(0, n), p.First(1, n), p.First(2, n), p.First(3, n)} }
	assert.Equal(t, []int{0, 3, 6, 10}, firsts(10))
	assert.Equal(t, []int{0, 1, 2, 3}, firsts(2))
}

func TestCallerDoesNotWaitForAbsentWorkers(t *testing.T) {
	p := &Pool{workers: make([]worker, 4)} // No goroutine serves them.
	var done []int
	p.Run(jobFunc(func(_, task int) { done = append(done, task) }), 8)
	assert.Equal(t, []int{0, 1, 3, 2, 5, 4, 7, 6}, done)
}

func TestWorkerTakesFromItsOwnNodeFirst(t *testing.T) {
	nodes := machine.Linux(numatest.Files("0-1", "2-4", "5"), 6).Nodes
	for _, c := range []struct {
		placement *numa.Placement
		want      map[int][]int
	}{
		{nil, map[int][]int{0: {0, 1, 2, 3, 4, 5}, 3: {3, 4, 5, 0, 1, 2}}},
		{numa.Plan(new(numatest.System), nodes, 6), map[int][]int{1: {1, 0, 2, 3, 4, 5}, 3: {3, 4, 2, 5, 0, 1}, 5: {5, 0, 1, 2, 3, 4}}},
	} {
		p := NewPlaced(6, c.placement)
		p.Close() // Only this goroutine works from here on.
		for id, want := range c.want {
			var done []int
			p.job = jobFunc(func(_, task int) { done = append(done, task) })
			for i := range p.workers {
				p.workers[i].offer.Store(uint64(i)<<32 | uint64(i+1))
			}
			p.work(id)
			assert.Equal(t, want, done)
		}
	}
}

func TestEveryWorkerIsBoundUntilClose(t *testing.T) {
	system := new(numatest.System)
	NewPlaced(3, numa.Plan(system, machine.Linux(numatest.Files("0", "1-2"), 3).Nodes, 3)).Close()
	assert.Equal(t, [][]int{{0}, {1, 2}, {1, 2}}, system.Bound)
	assert.Equal(t, [][]int{{1, 2}, {1, 2}, {0}}, system.Restored)
}

func TestParkedWorkersAndCallerAreWoken(t *testing.T) {
	p := New(3)
	defer p.Close()
	untilParked := func(id int) {
		for !p.workers[id].parked.Load() {
			runtime.Gosched()
		}
	}
	untilParked(1)
	untilParked(2)

	var started sync.WaitGroup
	started.Add(3)
	workers := make([]int, 3)
	p.Run(jobFunc(func(worker, task int) {
		started.Done()
		started.Wait()
		if worker != 0 {
			untilParked(0)
		}
		workers[task] = worker
	}), 3)
	assert.ElementsMatch(t, []int{0, 1, 2}, workers)
}

func BenchmarkHandOver(b *testing.B) {
	p := New(runtime.GOMAXPROCS(0))
	defer p.Close()
	for b.Loop() {
		p.Run(jobFunc(func(int, int) {}), p.Threads())
	}
}

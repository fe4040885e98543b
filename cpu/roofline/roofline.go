// Package roofline measures the two limits on the CPU platform's speed. A
// machine's own speed drifts, so measure them beside whatever they are compared
// with.
//
// It is exported only so that `belay bench` can reach the platform's kernels,
// and may change in any release.
package roofline

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/internal/numa"
	"github.com/belay-engine/belay/cpu/internal/pool"
)

const (
	// A buffer below leastBytes would be read from a cache.
	mostBytes, leastBytes = 1 << 30, 128 << 20
	// taskBytes is 48 streams of 1,025 cache lines. Streams that lie a power of two apart
	// compete for cache sets and memory banks.
	taskBytes = 48 * 1025 * 64
	// burnTasks tasks of burnRounds rounds keep a thread busy for some 20 ms.
	burnTasks, burnRounds = 100, 100_000
	passes                = 5
)

// A pattern is a way for a thread to read memory: some streams at once, each prefetched
// that many bytes ahead. Processors differ by a third in which one they read fastest.
type pattern struct{ streams, ahead int }

func patterns() []pattern { return []pattern{{1, 2048}, {3, 512}, {12, 4096}, {16, 2048}} }

// ReadBandwidth returns how fast that many threads read memory: the best of five
// passes in each of several patterns, over 1 GiB of huge pages, or over half the
// available memory if that is less. Each thread reads from its own NUMA node.
func ReadBandwidth(threads int) (bytesPerSecond float64, err error) {
	return readBandwidth(threads, machine.Probe())
}

func readBandwidth(threads int, m machine.Machine) (bytesPerSecond float64, err error) {
	if threads < 1 {
		return 0, fmt.Errorf("cannot measure with %d threads", threads)
	}
	bufferBytes := int(min(mostBytes, m.Available/2))
	if bufferBytes < leastBytes {
		return 0, fmt.Errorf("measuring memory bandwidth needs %d MiB of free memory, but there are %d", 2*leastBytes>>20, m.Available>>20)
	}
	memory := arena.Arena{Huge: true}
	buffer, err := memory.Bytes(bufferBytes)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, memory.Close()) }()
	tasks, placement := bufferBytes/taskBytes, numa.Plan(numa.OS(), m.Nodes, threads)
	workers := pool.NewPlaced(threads, placement)
	defer workers.Close()
	placement.Divide(buffer, func(worker int) int { return workers.First(worker, tasks) * taskBytes })

	// Memory that was never written is one page of zeros, which stays in the cache.
	workers.Run(job(func(task int) {
		for at := task * taskBytes; at+2 < (task+1)*taskBytes; at += 4096 {
			buffer[at], buffer[at+1], buffer[at+2] = byte(at>>12), byte(at>>20), byte(at>>28)
		}
	}), tasks)

	kernels := kernel.Available()[0]
	for _, p := range patterns() {
		bytesPerSecond = max(bytesPerSecond, bestRate(workers, tasks, func(task int) int {
			kernels.Scan(buffer[task*taskBytes:][:taskBytes], p.streams, p.ahead)
			return taskBytes
		}))
	}
	return bytesPerSecond, nil
}

// PeakFLOPS returns the float32 operations a second of that many threads, at
// least one, that only multiply and add in registers: the best of five passes
// with the widest instructions that any of the platform's kernels use here.
func PeakFLOPS(threads int) float64 {
	workers := pool.New(max(1, threads))
	defer workers.Close()
	kernels := kernel.Available()[0]
	return bestRate(workers, burnTasks*workers.Threads(), func(int) int { return kernels.Burn(burnRounds) })
}

// bestRate returns the most work a second in any pass, where do returns a task's work.
func bestRate(workers *pool.Pool, tasks int, do func(task int) int) (best float64) {
	for range passes {
		var work atomic.Int64
		start := time.Now()
		workers.Run(job(func(task int) { work.Add(int64(do(task))) }), tasks)
		best = max(best, float64(work.Load())/time.Since(start).Seconds())
	}
	return best
}

type job func(task int)

func (j job) Do(_, task int) { j(task) }

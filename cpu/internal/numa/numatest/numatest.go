// Package numatest stands in for a machine with several NUMA nodes.
package numatest

import (
	"fmt"
	"strconv"
	"sync"
	"testing/fstest"
)

// Files returns the proc and sys files of a machine with 16 GiB available, whose node i
// has the CPUs cpulists[i]. The process may use all of it.
func Files(cpulists ...string) fstest.MapFS {
	all := []byte(fmt.Sprintf("0-%d\n", len(cpulists)-1))
	root := fstest.MapFS{
		"proc/meminfo":                       {Data: []byte("MemTotal: 16777216 kB\nMemAvailable: 16777216 kB\n")},
		"sys/devices/system/node/online":     {Data: all},
		"sys/devices/system/node/has_memory": {Data: all},
	}
	for id, cpus := range cpulists {
		root["sys/devices/system/node/node"+strconv.Itoa(id)+"/cpulist"] = &fstest.MapFile{Data: []byte(cpus + "\n")}
	}
	return root
}

// System is a numa.System that only records its calls.
type System struct {
	// Policy is the answer of HasMemoryPolicy, and Err that of every other call.
	Policy bool
	Err    error

	mu sync.Mutex
	// Bound and Restored have the CPUs of each thread, in no fixed order.
	Bound, Restored [][]int
	// Preferred and Interleaved are in order of the calls.
	Preferred, Interleaved []Range
}

// Range is memory, and the nodes that it was given.
type Range struct {
	Memory []byte
	Nodes  []int
}

func record[T any](s *System, calls *[]T, call T) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	*calls = append(*calls, call)
	return s.Err
}

// BindThread adds to Bound, and restore to Restored.
func (s *System) BindThread(cpus []int) (restore func() error, err error) {
	return func() error { return record(s, &s.Restored, cpus) }, record(s, &s.Bound, cpus)
}

// HasMemoryPolicy returns Policy.
func (s *System) HasMemoryPolicy() bool { return s.Policy }

// Prefer adds to Preferred.
func (s *System) Prefer(memory []byte, node int) error {
	return record(s, &s.Preferred, Range{memory, []int{node}})
}

// Interleave adds to Interleaved.
func (s *System) Interleave(memory []byte, nodes []int) error {
	return record(s, &s.Interleaved, Range{memory, nodes})
}

package numa

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/belay-engine/belay/cpu/internal/machine"
)

func realNode(t *testing.T) machine.Node {
	for _, node := range machine.Probe().Nodes {
		if node.HasMemory {
			return node
		}
	}
	t.Skip("this kernel reports no NUMA node")
	return machine.Node{}
}

func skipIfRefused(t *testing.T, err error) {
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
		t.Skip(err)
	}
	require.NoError(t, err)
}

func TestOnlyTheBoundThreadIsConfinedAndOnlyUntilRelease(t *testing.T) {
	affinity := func() (mask unix.CPUSet) {
		assert.NoError(t, unix.SchedGetaffinity(0, &mask))
		return mask
	}
	cpus := realNode(t).CPUs[:1]
	p := Plan(OS(), []machine.Node{{CPUs: cpus}, {ID: 1, CPUs: cpus}}, 2)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var one unix.CPUSet
	one.Set(cpus[0])
	before := affinity()

	release := p.Bind(1)
	assert.Equal(t, one, affinity())
	// Each of these holds a thread, so the runtime has to start new ones.
	masks, done := make(chan unix.CPUSet), make(chan struct{})
	defer close(done)
	for range 16 {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			masks <- affinity()
			<-done
		}()
		assert.Equal(t, before, <-masks)
	}
	release()
	assert.Equal(t, before, affinity())
}

func TestKernelRecordsThePolicyOfWholePages(t *testing.T) {
	node, page := realNode(t).ID, os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 8*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { assert.NoError(t, unix.Munmap(memory)) }()

	skipIfRefused(t, OS().Interleave(memory, []int{node}))
	require.NoError(t, OS().Prefer(memory[page+1:4*page+1], node))   // Pages 2, 3 and 4 start here.
	require.NoError(t, OS().Prefer(memory[6*page+1:7*page-1], node)) // None does.
	for i := range memory {
		memory[i] = 1
	}
	maps, err := os.ReadFile("/proc/self/numa_maps")
	require.NoError(t, err)
	for first, want := range map[int]string{0: "interleave:%d anon=2 ", 2: "prefer:%d anon=3 ", 5: "interleave:%d anon=3 "} {
		address := fmt.Sprintf("%p", &memory[first*page])[2:]
		assert.Contains(t, regexp.MustCompile(address+" .*").FindString(string(maps)), fmt.Sprintf(want, node))
	}
	assert.EqualError(t, OS().Prefer(memory, 1023), "mbind: invalid argument")
}

func TestPolicyOfTheProcessIsNoticed(t *testing.T) {
	var nodes unix.CPUSet
	nodes.Set(realNode(t).ID)
	runtime.LockOSThread() // The thread ends with the test, and its policy with it.
	skipIfRefused(t, unix.SetMemPolicy(unix.MPOL_BIND, &nodes))
	assert.True(t, OS().HasMemoryPolicy())
	require.NoError(t, unix.SetMemPolicy(unix.MPOL_DEFAULT, new(unix.CPUSet)))
	assert.False(t, OS().HasMemoryPolicy())
}

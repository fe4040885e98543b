package numa

import (
	"cmp"
	"errors"
	"log"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/internal/numa/numatest"
)

func captureLog(t *testing.T) *strings.Builder {
	text, before := new(strings.Builder), log.Writer()
	log.SetOutput(text)
	t.Cleanup(func() { log.SetOutput(before) })
	return text
}

// place binds every worker in turn, and divides a buffer in which worker w has
// two bytes of value w.
func place(system System, root fstest.MapFS, threads int) *Placement {
	p := Plan(system, machine.Linux(root, 1).Nodes, threads)
	var memory []byte
	for worker := range threads {
		p.Bind(worker)()
		memory = append(memory, byte(worker), byte(worker))
	}
	p.Interleave(memory)
	p.Divide(memory, func(worker int) int { return 2 * worker })
	return p
}

func TestWorkersAndTheirSharesFollowTheTopology(t *testing.T) {
	for _, c := range []struct {
		name              string
		cpulists          []string
		status, hasMemory string
		policy            bool
		threads           int

		bound       [][]int
		shares      map[int][]byte
		interleaved []int
		log         string
	}{
		{
			name: "two sockets with sibling threads", cpulists: []string{"0-1,4-5", "2-3,6-7"}, threads: 4,
			bound:  [][]int{{0, 1, 4, 5}, {0, 1, 4, 5}, {2, 3, 6, 7}, {2, 3, 6, 7}},
			shares: map[int][]byte{0: {0, 0, 1, 1}, 1: {2, 2, 3, 3}}, interleaved: []int{0, 1},
			log: `threads="2 on node 0, 2 on node 1" memory="on nodes [0 1]"`,
		},
		{
			name: "a mask that leaves uneven nodes", cpulists: []string{"0-3", "4-7"}, status: "Cpus_allowed_list:\t3-6\n", threads: 4,
			bound:  [][]int{{3}, {4, 5, 6}, {4, 5, 6}, {4, 5, 6}},
			shares: map[int][]byte{0: {0, 0}, 1: {1, 1, 2, 2, 3, 3}}, interleaved: []int{0, 1},
			log: `threads="1 on node 0, 3 on node 1"`,
		},
		{
			name: "more threads than CPUs", cpulists: []string{"0", "1"}, threads: 3,
			bound:  [][]int{{0}, {0}, {1}},
			shares: map[int][]byte{0: {0, 0, 1, 1}, 1: {2, 2}}, interleaved: []int{0, 1},
			log: `threads="2 on node 0, 1 on node 1"`,
		},
		{
			name: "fewer threads than nodes", cpulists: []string{"0-1", "2-3", "4-5", "6-7"}, threads: 2,
			bound:  [][]int{{0, 1}, {4, 5}},
			shares: map[int][]byte{0: {0, 0}, 2: {1, 1}}, interleaved: []int{0, 2},
			log: `threads="1 on node 0, 1 on node 2"`,
		},
		{
			name: "a node without CPUs and one without memory", cpulists: []string{"0", "", "1", "2"}, hasMemory: "0-1,3\n", threads: 3,
			bound:  [][]int{{0}, {1}, {2}},
			shares: map[int][]byte{0: {0, 0}, 3: {2, 2}}, interleaved: []int{0, 3},
			log: `threads="1 on node 0, 1 on node 2, 1 on node 3" memory="on nodes [0 3]"`,
		},
		{
			name: "a cpuset that allows one node's memory", cpulists: []string{"0", "1"}, status: "Mems_allowed:\t2\nMems_allowed_list:\t1\n", threads: 2,
			bound:  [][]int{{0}, {1}},
			shares: map[int][]byte{1: {1, 1}}, interleaved: []int{1},
			log: `memory="on nodes [1]"`,
		},
		{
			name: "a policy from numactl", cpulists: []string{"0", "1"}, policy: true, threads: 2,
			bound: [][]int{{0}, {1}}, log: `memory="by the process's own policy"`,
		},
		{name: "a mask that leaves one node", cpulists: []string{"0-3", "4-7"}, status: "Cpus_allowed_list:\t4-7\n", threads: 4},
		{name: "one thread", cpulists: []string{"0-3", "4-7"}, threads: 1},
		{name: "one node", cpulists: []string{"0-3"}, threads: 4},
		{name: "a kernel without NUMA", threads: 4},
	} {
		t.Run(c.name, func(t *testing.T) {
			logged, system, root := captureLog(t), &numatest.System{Policy: c.policy}, fstest.MapFS{}
			if c.cpulists != nil {
				root = numatest.Files(c.cpulists...)
				root["sys/devices/system/node/has_memory"].Data = []byte(cmp.Or(c.hasMemory, "0-3\n"))
			}
			root["proc/self/status"] = &fstest.MapFile{Data: []byte(c.status)}
			p := place(system, root, c.threads)

			assert.Equal(t, c.bound, system.Bound)
			assert.Equal(t, c.bound, system.Restored)
			require.Len(t, system.Preferred, len(c.shares))
			for _, r := range system.Preferred {
				assert.Equal(t, c.shares[r.Nodes[0]], r.Memory)
			}
			var interleaved []int
			for _, r := range system.Interleaved {
				interleaved = append(interleaved, r.Nodes...)
			}
			assert.Equal(t, c.interleaved, interleaved)
			if c.bound == nil {
				assert.Nil(t, p)
				assert.Empty(t, logged.String())
			}
			assert.Contains(t, logged.String(), c.log)
		})
	}
}

func TestRefusalsAreLoggedOnce(t *testing.T) {
	logged, system := captureLog(t), &numatest.System{Err: errors.New("operation not permitted")}
	place(system, numatest.Files("0-1", "2-3"), 4)
	assert.Equal(t, 1, strings.Count(logged.String(), "WARN"))
	assert.Contains(t, logged.String(), `error="operation not permitted"`)
	assert.Empty(t, system.Restored)
}

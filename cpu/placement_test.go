package cpu

import (
	"bytes"
	"fmt"
	"log/slog"
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/internal/numa"
	"github.com/belay-engine/belay/cpu/internal/numa/numatest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// openOnNodes opens the platform on a machine whose nodes have those CPUs.
func openOnNodes(t tester, system numa.System, set kernel.Set, cfg plugin.Config, cpulists ...string) *dev {
	p := platform{isa: set.Name(), system: system, probe: func() machine.Machine { return machine.Linux(numatest.Files(cpulists...), 1) }}
	d, err := p.Open(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return d
}

// unwritten fails a test that places memory too late.
type unwritten struct {
	*numatest.System
	t *testing.T
}

func (u unwritten) Prefer(memory []byte, node int) error {
	assert.Equal(u.t, len(memory), bytes.Count(memory, []byte{0}))
	return u.System.Prefer(memory, node)
}

// With a panel to a task, four workers take tasks 0-1, 2-4, 5-6 and 7-9 of parts with 6,
// 2 and 2 panels. The first worker is on node 0, the next two on node 1, and the last on node 2.
func TestWeightsLieOnTheNodeThatIsOfferedThem(t *testing.T) {
	const inputs, panel = 1024, taskBytes
	sets, system := kernel.Available(), new(numatest.System)
	d := openOnNodes(t, unwritten{system, t}, sets[len(sets)-1], plugin.Config{DType: plugin.Float32, Threads: 4}, "0", "1-2", "3")
	l := newLinear(t, d, true, randomPart(1, 96, inputs, false), randomPart(2, 32, inputs, false), randomPart(3, 20, inputs, false)).(*linear)

	want := []struct{ part, from, to, node int }{{0, 0, 2, 0}, {0, 2, 6, 1}, {1, 0, 1, 1}, {1, 1, 2, 2}, {2, 0, 2, 2}}
	require.Len(t, system.Preferred, len(want))
	for i, w := range want {
		got := system.Preferred[i]
		assert.Same(t, &l.parts[w.part].weight.Data[w.from*panel], &got.Memory[0], "call %d", i)
		assert.Equal(t, (w.to-w.from)*panel, len(got.Memory), "call %d", i)
		assert.Equal(t, []int{w.node}, got.Nodes, "call %d", i)
	}
}

// Two workers each take 36 of 72 panels, which is a whole number of tasks in every set.
func TestAWorkerReadsOnlyItsOwnNodesPanelsInAnyBatch(t *testing.T) {
	const inputs, outputs = 512, 72 * kernel.PanelCols
	for _, set := range kernel.Available() {
		d := openOnNodes(t, new(numatest.System), set, plugin.Config{DType: plugin.Float32, Threads: 2}, "0", "1")
		l := newLinear(t, d, false, randomPart(1, outputs, inputs, false))
		for _, rows := range []int{1, 2, 3, 4, 16} {
			t.Run(fmt.Sprint(set.Name(), "/", rows), func(t *testing.T) {
				d.Linear([]device.Tensor{blank(rows, outputs)}, tensor(inputs, random(2, rows*inputs)...), l)
				out := matrix(blank(rows, outputs))
				d.matmul.outs[0] = out
				for task := range d.pool.First(1, d.matmul.plan.tasks) {
					d.matmul.Do(0, task)
				}
				assert.Equal(t, outputs/2, slices.IndexFunc(out.Row(0), func(v float32) bool { return math.IsNaN(float64(v)) }))
			})
		}
	}
}

func TestExpertsAndActivationsAreInterleaved(t *testing.T) {
	system := new(numatest.System)
	d := openOnNodes(t, system, fastest(), plugin.Config{DType: plugin.Float32, Threads: 2}, "0", "1")
	e := newExperts(t, d, randomExperts(softmaxRouting(4, 2), 64, 64, 8))
	assert.Empty(t, system.Preferred)
	require.Len(t, system.Interleaved, 2)
	for i, inside := range []any{&e.down[3].parts[0].weight.Data[0], &d.moe.results[0]} {
		address := func(pointer any) uintptr { return reflect.ValueOf(pointer).Pointer() }
		r := system.Interleaved[i]
		assert.Less(t, address(inside)-address(r.Memory), uintptr(len(r.Memory)))
		assert.Equal(t, []int{0, 1}, r.Nodes)
	}
}

func TestPlacedLinearHasTheBitsOfOneThread(t *testing.T) {
	defer slog.SetLogLoggerLevel(slog.SetLogLoggerLevel(slog.LevelWarn))
	rapid.Check(t, func(t *rapid.T) {
		set := rapid.SampledFrom(kernel.Available()).Draw(t, "set")
		cfg := plugin.Config{
			DType:        rapid.SampledFrom(floatTypes()).Draw(t, "dtype"),
			Quantization: rapid.SampledFrom(weightForms()).Draw(t, "quantization"),
			Threads:      rapid.IntRange(2, 5).Draw(t, "threads"),
		}
		rows, inputs := rapid.SampledFrom([]int{1, 2, 3, 4, 7, 50}).Draw(t, "rows"), rapid.SampledFrom([]int{200, 1024}).Draw(t, "inputs")
		most := 400
		if set.Name() == "generic" { // It is slow under the race detector.
			rows, most = min(rows, 3), 70
		}
		var parts []device.LinearPart
		outputs := 0
		for i, n := range rapid.SliceOfN(rapid.IntRange(1, most), 1, 3).Draw(t, "outputs") {
			parts, outputs = append(parts, randomPart(uint64(2*i), n, inputs, i != 1)), outputs+n
		}
		run := func(d *dev) []float32 {
			out := blank(rows, outputs)
			d.Linear([]device.Tensor{out}, tensor(inputs, random(9, rows*inputs)...), newLinear(t, d, false, parts...))
			return elements(out)
		}
		requireSameBits(t, run(openAs(t, set, cfg.DType, 1, cfg.Quantization)), run(openOnNodes(t, new(numatest.System), set, cfg, "0-1", "2", "3-4")))
	})
}

//go:build linux && cgo

package ascend

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
)

func cpuNanoseconds(b *testing.B) int64 {
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return usage.Utime.Nano() + usage.Stime.Nano()
}

// BenchmarkDecodeStep times the plugin's side of a step of 64 requests, with the
// stand-in's checks but none of its arithmetic. It says nothing about an NPU.
func BenchmarkDecodeStep(b *testing.B) {
	for _, c := range []struct {
		name     string
		eager    bool
		sampling plugin.Sampling
	}{
		{"greedy/eager", true, plugin.Sampling{}},
		{"greedy/graph", false, plugin.Sampling{}},
		{"top-p/eager", true, plugin.Sampling{Temperature: 0.7, TopP: 0.9}},
		{"top-p/graph", false, plugin.Sampling{Temperature: 0.7, TopP: 0.9}},
	} {
		b.Run(c.name, func(b *testing.B) {
			const rows, context = 64, 4096
			useSim(b)
			b.Setenv("BELAY_SIM_NO_MATH", "1")
			b.Setenv("BELAY_SIM_MEMORY", fmt.Sprint(64<<30))
			w := startWorker(b, plugin.Config{
				// These are the operators of Qwen3-8B: without arithmetic, widths cost nothing.
				ModelDir: withLayers(b, fixture.Load(b, "qwen3"), 36), EnforceEager: c.eager, MaxNumSeqs: rows, MaxModelLen: context, NumBlocks: rows * context / blockSize,
			})
			var first, next plugin.Step
			for i := range rows {
				id, blocks := plugin.RequestID(i), make([]int32, context/blockSize)
				for j := range blocks {
					blocks[j] = int32(i*len(blocks) + j)
				}
				first.Finished = append(first.Finished, id)
				first.New = append(first.New, plugin.NewRequest{
					ID: id, Work: plugin.Work{NumScheduled: 1}, Prompt: []int32{5}, Sampling: c.sampling, Blocks: [][]int32{blocks},
				})
				next.Cached = append(next.Cached, plugin.CachedRequest{ID: id, Work: plugin.Work{NumScheduled: 1}, NumOutput: plugin.NotCarried})
			}
			w.step(b, first)
			cpu, syncs, launches := cpuNanoseconds(b), simtest.Counter("syncs"), simtest.Counter("launches")
			for computed := 1; b.Loop(); computed = (computed + 1) % (context - 1) {
				for i := range next.Cached {
					next.Cached[i].NumComputed = computed
				}
				if computed == 0 {
					w.step(b, first)
				} else {
					w.step(b, next)
				}
			}
			b.ReportMetric(float64(cpuNanoseconds(b)-cpu)/float64(b.N), "cpu-ns/op")
			b.ReportMetric(float64(simtest.Counter("syncs")-syncs)/float64(b.N), "syncs/op")
			b.ReportMetric(float64(simtest.Counter("launches")-launches)/float64(b.N), "launches/op")
		})
	}
}

package cpu

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// BenchmarkLoRA runs steps of SmolLM2-135M with adapters on every projection, in turn with
// steps without them. It reports the median of the time that they add.
func BenchmarkLoRA(b *testing.B) {
	m := modelShapes()[0]
	spec := newSpec(m.heads, m.kvHeads, m.headSize, 16)
	spec.Scale, spec.Layers, spec.MaxNumBatchedTokens, spec.MaxModelLen = 0.125, m.layers, 512, 4096
	s := newStack(b, openAs(b, fastest(), plugin.BFloat16, benchThreads(), ""), spec, m.mlp, m.vocabulary, 256).withAdapters(b, 4, 16)
	for _, c := range []struct {
		name     string
		requests int
		tokens   int
		slots    []int32
	}{
		{"decode16InTurn", 16, 1, slices.Repeat([]int32{0, 1, 2, 3}, 4)},
		{"decode16Shuffled", 16, 1, []int32{2, 0, 0, 3, 1, 2, 3, 0, 1, 1, 2, 3, 3, 0, 2, 1}},
		{"decode1", 1, 1, []int32{0}},
		{"prefill512", 1, 512, make([]int32, 512)},
	} {
		b.Run(c.name, func(b *testing.B) {
			in, none := s.inputs(c.requests, row(128/c.tokens, c.tokens)), slices.Repeat([]int32{device.NoSlot}, len(c.slots))
			step := func(slots []int32) float64 {
				start := time.Now()
				s.ChooseSlots(slots)
				require.NoError(b, s.step(in))
				return time.Since(start).Seconds()
			}
			var added []float64
			for b.Loop() {
				added = append(added, 100*(step(c.slots)/step(none)-1))
			}
			b.ReportMetric(median(added), "%added")
		})
	}
}

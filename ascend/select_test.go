//go:build linux && cgo

package ascend

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// counted returns how much each of the stand-in's counters rises in a step.
func (w *workload) counted() map[string]int64 {
	counts := map[string]int64{}
	for _, name := range []string{"syncs", "mallocs", "launches", "replays", "d2h_bytes"} {
		counts[name] = -simtest.Counter(name)
	}
	w.advance()
	for name := range counts {
		counts[name] += simtest.Counter(name)
	}
	return counts
}

func TestCallsPerDecodeStep(t *testing.T) {
	const rows = 5
	for name, c := range map[string]struct {
		sampling plugin.Sampling
		rowBytes int
	}{
		"greedy":       {plugin.Sampling{}, 8},
		"top-k, top-p": {plugin.Sampling{Temperature: 0.7, TopK: 20, TopP: 0.9}, 4 + 64*(2+8)},
		"penalty":      {plugin.Sampling{PresencePenalty: 1}, 512 * 2},
	} {
		launches := map[bool]int64{}
		for _, eager := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s, eager %v", name, eager), func(t *testing.T) {
				cfg := llama(t, 8, 16)
				cfg.EnforceEager = eager
				w := newWorkload(t, cfg, slices.Repeat([]sequence{{prompt: prompt(1, 120), sampling: c.sampling, length: 20}}, rows)...)
				deviceMallocs := simtest.Counter("aclrtMalloc")
				for w.advance(); !w.sequences[0].done(); {
					got := w.counted()
					require.EqualValues(t, 1, got["syncs"])
					require.Zero(t, got["mallocs"])
					require.EqualValues(t, rows*c.rowBytes, got["d2h_bytes"])
					require.Equal(t, eager, got["replays"] == 0)
					launches[eager] = got["launches"]
				}
				assert.Equal(t, deviceMallocs, simtest.Counter("aclrtMalloc"), "profiling sized everything")
			})
		}
		t.Logf("%s: %d launches in a replay, %d in an eager step", name, launches[false], launches[true])
		assert.LessOrEqual(t, 3*launches[false], launches[true], name)
	}
}

func TestPicksOnTheDeviceEqualThoseFromWholeRows(t *testing.T) {
	settings := []plugin.Sampling{
		{}, {Temperature: 0.7, TopP: 0.9}, {Temperature: 1, TopK: 50}, {Temperature: 1, TopK: 100, TopP: 0.95}, {Temperature: 5},
		{Temperature: 1, MinP: 0.05}, {Temperature: 1e-3}, {Temperature: 1e-40}, {Temperature: 1, RepetitionPenalty: 1.3},
		{MinTokens: 5, StopTokens: []int32{fixture.EOS}},
	}
	const length = 24
	w := newWorkload(t, llama(t, 32, 32))
	for i, s := range settings {
		s.Seed = uint64(i)
		w.add(sequence{prompt: prompt(i, 4), sampling: s, length: length})
		s.Logprobs = true // They take the whole row.
		w.add(sequence{prompt: prompt(i, 4), sampling: s, length: length})
	}
	syncs := simtest.Counter("syncs")
	outputs := w.finish()
	for i, s := range settings {
		assert.Len(t, outputs[2*i], length)
		assert.Equal(t, outputs[2*i+1], outputs[2*i], "%+v", s)
	}
	assert.EqualValues(t, 2*length, simtest.Counter("syncs")-syncs, "the coldest row overflows its sum in every step")
}

func TestNaNFailsItsRequestAlone(t *testing.T) {
	const poisoned = 300
	useSim(t)
	model := fixture.Load(t, "llama")
	model.SetConfig(t, map[string]any{"tie_word_embeddings": false})
	model.EditTensors(t, func(tensors map[string]fixture.Tensor) {
		table := tensors["model.embed_tokens.weight"]
		head := table
		head.Data = slices.Clone(table.Data)
		tensors["lm_head.weight"] = head
		device.Encode(table.Data[poisoned*table.Shape[1]*2:], plugin.BFloat16, []float32{float32(math.NaN())})
	})
	w := newWorkload(t, plugin.Config{ModelDir: model.Dir, NumBlocks: 32, MaxNumSeqs: 4},
		sequence{prompt: prompt(1, 3), length: 2},
		sequence{prompt: []int32{poisoned}, joins: 1, length: 2},
		sequence{prompt: []int32{poisoned}, joins: 1, length: 2, sampling: plugin.Sampling{Temperature: 1, TopK: 5}})
	outputs := w.finish()
	assert.Len(t, outputs[0], 2)
	assert.Equal(t, 1, w.counters["graph_replays"])
	for _, s := range w.sequences[1:] {
		assert.Contains(t, s.failure, "a logit of NaN")
	}
}

func TestSelectReadsScatteredUnalignedRows(t *testing.T) {
	inEachDType(t, func(b bench) {
		const cols = 37
		values := b.random(6 * cols)
		whole := device.Want{Kind: device.WantRow}
		got, err := b.dev.Select(b.upload(cols, values), []device.Want{
			{Kind: device.WantBest}, whole, whole, {Kind: device.WantLikeliest, Temperature: 2}, {}, whole,
		})
		require.NoError(b, err)
		assert.Equal(b, []int32{int32(slices.Index(values, slices.Max(values[:cols])))}, got[0].Tokens)
		assert.Equal(b, rowsOf(values, cols, 1, 2, 5), slices.Concat(got[1].Logits, got[2].Logits, got[5].Logits))
		assert.ElementsMatch(b, rowsOf(values, cols, 3), got[3].Logits)
	})
}

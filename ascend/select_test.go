//go:build linux && cgo

package ascend

import (
	"fmt"
	"math"
	"math/rand/v2"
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

// someTokens is a grammar's mask: it allows about half of the fixtures' tokens, and other
// ones at each position.
func someTokens(position int) []uint32 {
	rng, words := rand.New(rand.NewPCG(7, uint64(position))), make([]uint32, 512/32)
	for i := range words {
		words[i] = rng.Uint32()
	}
	return words
}

func TestCallsPerDecodeStep(t *testing.T) {
	const rows = 5
	sampled := plugin.Sampling{Temperature: 0.7, TopK: 20, TopP: 0.9}
	penalized := sampled
	penalized.RepetitionPenalty, penalized.FrequencyPenalty = 1.2, 0.3
	for name, c := range map[string]struct {
		sequence
		rowBytes, launches int
	}{
		"greedy":             {sequence{}, 4 + 2, 2},
		"sampled":            {sequence{sampling: sampled}, 4 + 64*(2+8), 3},
		"greedy, penalty":    {sequence{sampling: plugin.Sampling{PresencePenalty: 1}}, 4 + 2 + 4, 12},
		"greedy, grammar":    {sequence{mask: someTokens}, 4 + 2 + 4, 7},
		"sampled, penalties": {sequence{sampling: penalized}, 2 + 4 + 64*(4+8), 13},
		"sampled, grammar":   {sequence{sampling: sampled, mask: someTokens}, 2 + 4 + 64*(4+8), 8},
		"logprobs":           {sequence{sampling: plugin.Sampling{Logprobs: true, PresencePenalty: 1}}, 512 * 2, 0},
	} {
		for _, eager := range lastIfShort(true, false) {
			t.Run(fmt.Sprintf("%s, eager %v", name, eager), func(t *testing.T) {
				cfg := llama(t, 8, 16)
				cfg.EnforceEager, c.prompt, c.length = eager, prompt(1, 124), 10
				w := newWorkload(t, cfg, slices.Repeat([]sequence{c.sequence}, rows)...)
				deviceMallocs := simtest.Counter("aclrtMalloc")
				for w.advance(); !w.sequences[0].done(); {
					got := w.counted()
					require.EqualValues(t, 1, got["syncs"])
					require.Zero(t, got["mallocs"])
					require.EqualValues(t, rows*c.rowBytes, got["d2h_bytes"])
					require.Equal(t, eager, got["replays"] == 0)
					if !eager {
						require.EqualValues(t, 2+c.launches, got["launches"], "an update for each layer, and the selection")
					}
				}
				assert.Equal(t, deviceMallocs, simtest.Counter("aclrtMalloc"), "profiling sized everything")
			})
		}
	}
}

// A request with logprobs has the host apply its controls to whole rows. Its tokens then serve
// as drafts, some of them spoiled, for a request whose controls the device applies.
func TestControlsOnTheDeviceGiveTheHostsTokens(t *testing.T) {
	const length = 30
	var sequences []sequence
	few := []int32{11, 12, 13, 40, 41, 77, 300, 301, 500, 511}
	for i, s := range []plugin.Sampling{
		{}, {RepetitionPenalty: 1.25}, {RepetitionPenalty: 0.5, FrequencyPenalty: 2}, {AllowedTokens: few, FrequencyPenalty: 0.7, PresencePenalty: -0.3},
		{LogitBias: map[int32]float32{12: 100, 13: 9, 14: float32(math.Inf(-1))}, MinTokens: 6, StopTokens: []int32{12}, FrequencyPenalty: 8},
	} {
		for _, s.Temperature = range []float32{0, 0.9} {
			s.Seed, s.TopK = uint64(i), 30
			own := sequence{prompt: prompt(i, 6), sampling: s, length: length}
			sequences = append(sequences, own)
			own.mask = someTokens
			sequences = append(sequences, own)
		}
	}
	for _, lacks := range []string{"", "aclnnSWhere"} {
		t.Run("lacks "+lacks, func(t *testing.T) {
			t.Setenv("BELAY_SIM_LACKS", lacks)
			cfg := llama(t, 32, 64)
			cfg.EnforceEager, cfg.NumSpeculativeTokens = true, 3
			w := newWorkload(t, cfg)
			for _, s := range sequences {
				s.sampling.Logprobs = true
				w.add(s)
			}
			want := w.finish()
			for i, s := range sequences {
				require.Len(t, want[i], length)
				s.guesses = slices.Clone(want[i])
				for at := 5; at < length; at += 7 {
					s.guesses[at] = s.guesses[at-1]
				}
				w.add(s)
			}
			steps, syncs := w.steps, simtest.Counter("syncs")
			assert.Equal(t, want, w.finish()[len(want):])
			assert.Less(t, w.steps-steps, length/2, "most drafts are accepted")
			assert.EqualValues(t, w.steps-steps, simtest.Counter("syncs")-syncs, "no step went back for whole rows")
			assert.Equal(t, lacks == "", simtest.Counter("aclnnDiv") > 0)
		})
	}
}

func TestAMaskThatAllowsNothingFailsItsRequestAlone(t *testing.T) {
	nothing := func(int) []uint32 { return make([]uint32, 512/32) }
	w := newWorkload(t, llama(t, 2, 4), sequence{prompt: prompt(1, 3), length: 2}, sequence{prompt: prompt(2, 3), length: 2, mask: nothing})
	assert.Len(t, w.finish()[0], 2)
	assert.Contains(t, w.sequences[1].failure, "no token is left")
}

func TestEditsTakeSeveralPassesAndMasksEndWithinAWord(t *testing.T) {
	const cols = editsPerPass/2 + 7
	b := newBench(t, plugin.BFloat16)
	wants := make([]device.Want, 3)
	for row := range wants {
		a := &device.Adjustment{}
		for token := range int32(cols) {
			a.Edits = append(a.Edits, device.Edit{Token: token, Repetition: 1, Penalty: -float32(token)})
		}
		if row != 1 {
			a.Allowed = slices.Repeat([]uint32{math.MaxUint32}, cols/32+1)
			a.Allowed[cols/32] = 1 << row
		}
		wants[row] = device.Want{Kind: device.WantBest, Adjustment: a}
	}
	got, err := b.dev.Select(b.upload(cols, make([]float32, 3*cols)), wants)
	require.NoError(t, err)
	assert.Equal(t, []int32{cols - 7, cols - 1, cols - 5}, slices.Concat(got[0].Tokens, got[1].Tokens, got[2].Tokens))
}

func TestAGreedyRowsSumDoesNotOverflowFloat16(t *testing.T) {
	b := newBench(t, plugin.Float16)
	got, err := b.dev.Select(b.upload(4096, slices.Repeat([]float32{-30}, 4096)), []device.Want{{Kind: device.WantBest}})
	require.NoError(t, err)
	assert.EqualValues(t, -30*4096, got[0].LogSum)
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

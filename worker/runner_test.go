package worker

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
)

func withReplayer(sizes ...int) (*scripted, *replayer) {
	s := newScripted()
	e := &replayer{model: scriptedModel{s}, sizes: sizes}
	s.executor = e
	return s, e
}

func TestAVacatedRowKeepsNoRestriction(t *testing.T) {
	h, free, onlyFive := start(t, newScripted(), smallConfig()), plugin.Sampling{}, plugin.Sampling{AllowedTokens: []int32{5}}
	h.run(stepOf(fresh(1, sequence(0, 2), free, 0), fresh(2, sequence(3, 2), onlyFive, 1)))
	h.run(stepOf(1, cached(2, 2, 1)))
	out := h.run(stepOf(cached(2, 3, 1), fresh(3, sequence(9, 3), free, 0)))
	assert.Equal(t, []int32{5}, out[2].Tokens)
	assert.NotEqual(t, []int32{5}, out[3].Tokens)
	assert.Equal(t, alone(t, sequence(9, 3), free, 1), out[3].Tokens)
}

func TestDecodesMoveFirstWithTheirOwnSettings(t *testing.T) {
	h := start(t, newScripted(), smallConfig())
	long := fresh(1, sequence(0, 8), plugin.Sampling{AllowedTokens: []int32{7}}, 0, 1)
	long.NumScheduled = 4
	h.run(stepOf(long, fresh(2, sequence(3, 2), plugin.Sampling{AllowedTokens: []int32{5}}, 2)))
	h.run(stepOf(cached(1, 4, 4), cached(2, 2, 1)))
	assert.Equal(t, []plugin.RequestOutput{{ID: 2, Tokens: []int32{5}}, {ID: 1, Tokens: []int32{7}}}, h.last.Requests)
}

func TestAFinishedIDMayReturnInTheSameStep(t *testing.T) {
	h := start(t, newScripted(), smallConfig())
	h.run(stepOf(fresh(1, sequence(0, 5), plugin.Sampling{AllowedTokens: []int32{5}}, 0, 1)))
	out := h.run(stepOf(1, 1, 99, fresh(1, sequence(9, 3), plugin.Sampling{}, 31)))
	assert.Equal(t, alone(t, sequence(9, 3), plugin.Sampling{}, 1), out[1].Tokens)
}

func TestTheWorkerKeepsNoReferenceToAStep(t *testing.T) {
	settings := func() plugin.Sampling {
		return plugin.Sampling{AllowedTokens: sequence(0, 9), LogitBias: map[int32]float32{1: 50, 2: 40}, MinTokens: 5, StopTokens: []int32{1}}
	}
	h, n := start(t, newScripted(), smallConfig()), fresh(1, sequence(4, 3), settings(), 3, 2)
	n.Drafts, n.NumScheduled, n.Sampling.Logprobs = []int32{2}, 4, true
	require.NoError(t, h.Execute(stepOf(n)))
	for _, s := range [][]int32{n.Prompt, n.Drafts, n.Blocks[0], n.Sampling.AllowedTokens, n.Sampling.StopTokens} {
		clear(s)
	}
	clear(n.Sampling.LogitBias)
	first, err := h.Sample(nil)
	require.NoError(t, err)
	assert.Equal(t, []int32{2, 2}, first.Requests[0].Tokens)
	h.run(stepOf())
	requireScores(t, h.run(stepOf(cached(1, 0, 5)))[1].Logprobs, []int32{4, 5, 6, 2, 2, 2}, 5, 0)
}

func TestResumedRequestEmitsNothingUntilCaughtUp(t *testing.T) {
	prompt, seeded := sequence(3, 6), plugin.Sampling{Temperature: 1, Seed: 31, RepetitionPenalty: 1.5}
	h, want := start(t, newScripted(), smallConfig()), alone(t, prompt, seeded, 7)
	got := slices.Clone(h.run(stepOf(fresh(1, prompt, seeded, 0, 1, 2)))[1].Tokens)
	for c := 6; c < 10; c++ {
		got = append(got, h.run(stepOf(cached(1, c, 1)))[1].Tokens...)
	}
	h.run(stepOf(fresh(2, sequence(20, 12), plugin.Sampling{}, 2, 1, 0)))

	assert.Empty(t, h.run(stepOf(resumed(cached(1, 0, 4, 9))))[1].Tokens)
	assert.Empty(t, h.run(stepOf(cached(1, 4, 4, 7)))[1].Tokens, "the prompt ends here, but the output does not")
	got = append(got, h.run(stepOf(cached(1, 8, 3, 8)))[1].Tokens...)
	got = append(got, h.run(stepOf(cached(1, 11, 1)))[1].Tokens...)
	assert.Equal(t, want, got)
}

func TestTheHostsTokensAreVerifiedAppendedOrTruncated(t *testing.T) {
	prompt, penalised := sequence(3, 4), plugin.Sampling{LogitBias: map[int32]float32{1: 90, 2: 80, 3: 70, 4: 60}, PresencePenalty: 100}
	h := start(t, newScripted(), smallConfig())
	assert.Equal(t, []int32{1}, h.run(stepOf(fresh(1, prompt, penalised, 0, 1)))[1].Tokens)

	echo := cached(1, 4, 1)
	echo.Tokens, echo.TokenStart, echo.NumOutput = []int32{1}, 4, 1
	assert.Equal(t, []int32{2}, h.run(stepOf(echo))[1].Tokens)
	assert.Equal(t, []int32{3}, h.run(stepOf(cached(1, 5, 1)))[1].Tokens)

	shorter := cached(1, 4, 1)
	shorter.NumOutput = 1
	assert.Equal(t, []int32{2}, h.run(stepOf(shorter))[1].Tokens, "a dropped token is no longer penalised")

	longer := cached(1, 5, 2)
	longer.Tokens, longer.TokenStart, longer.NumOutput = []int32{1, 2, 3}, 4, 3
	assert.Equal(t, []int32{4}, h.run(stepOf(longer))[1].Tokens)
}

func TestARepeatedPromptRunsOnItsSharedBlocks(t *testing.T) {
	for chunked, state := range map[bool]string{true: "ChunkedPrefill", false: "PrefillCacheHit"} {
		// A prompt of whole blocks computes its last one again.
		for length, hit := range map[int]int{11: 8, 8: 4} {
			cfg, prompt := smallConfig(), sequence(0, length)
			cfg.ChunkedPrefill, cfg.MaxNumBatchedTokens = chunked, 30
			h, want := start(t, newScripted(), cfg), alone(t, prompt, plugin.Sampling{}, 1)
			assert.Equal(t, want, h.run(stepOf(fresh(1, prompt, plugin.Sampling{}, 5, 3, 4)))[1].Tokens)

			again := fresh(2, prompt, plugin.Sampling{PromptLogprobs: true}, append([]int32{5, 3}[:hit/4], 0)...)
			again.NumComputed, again.NumScheduled = hit, length-hit
			out := h.run(stepOf(again))[2]
			assert.Equal(t, state, h.last.AttentionState)
			assert.Equal(t, want, out.Tokens)
			assert.Equal(t, hit+1, out.PromptLogprobsStart)
			assert.Len(t, out.PromptLogprobs, length-hit-1)
			requireScores(t, out.PromptLogprobs, prompt, hit+1, 0)
		}
	}
}

func TestAShortPromptIsNotTakenForADecode(t *testing.T) {
	s, _ := withReplayer(1, 4)
	h, greedy := start(t, s, smallConfig()), plugin.Sampling{}
	chunk := fresh(3, sequence(8, 4), greedy, 2)
	chunk.NumScheduled = 3
	for _, c := range []struct {
		step    *plugin.Step
		prompt  []int32
		state   string
		replays uint64
	}{
		{stepOf(fresh(1, sequence(0, 4), greedy, 0)), sequence(0, 4), "PrefillNoCache", 0},
		{stepOf(fresh(2, sequence(5, 1), greedy, 1)), sequence(5, 1), "PrefillNoCache", 0},
		{stepOf(chunk), nil, "PrefillNoCache", 0},
		{stepOf(cached(3, 3, 1)), sequence(8, 4), "DecodeOnly", 1},
	} {
		h.run(c.step)
		assert.Equal(t, c.state, h.last.AttentionState)
		assert.Equal(t, []plugin.Counter{{Name: "replays", Delta: c.replays}}, h.last.Counters)
		if c.prompt != nil {
			assert.Equal(t, alone(t, c.prompt, greedy, 1), h.last.Requests[0].Tokens)
		}
	}
}

func TestDummyStepsAndPaddingLeaveTheCacheAloneUpToTheLastPosition(t *testing.T) {
	s, e := withReplayer(4)
	h, prompt := start(t, s, smallConfig()), sequence(1, 3)
	got := slices.Clone(h.run(stepOf(fresh(1, prompt, plugin.Sampling{}, 0, 7, 6, 5, 4, 3, 2, 1)))[1].Tokens)
	for c := 3; c < 30; c++ {
		before := slices.Clone(s.cache)
		require.NoError(t, e.dummy(4))
		require.Equal(t, before, s.cache)
		require.ErrorContains(t, h.Execute(stepOf(cached(1, c, 1, 8))), "it has 9 blocks")
		got = append(got, h.run(stepOf(cached(1, c, 1)))[1].Tokens...)
	}
	assert.Equal(t, alone(t, prompt, plugin.Sampling{}, 28), got)
	assert.ErrorContains(t, h.Execute(stepOf(cached(1, 30, 1))), "--max-model-len is 30")
	assert.ErrorContains(t, e.dummy(5), "from 1 to 4")
}

// idler is an [Executor] that pads to a fixed size and never runs the model.
type idler struct {
	replayer
	padTo int
}

func (e *idler) Pad(*attention.CommonMetadata) int                             { return e.padTo }
func (e *idler) Forward(*attention.CommonMetadata, attention.Metadata, func()) {}

func TestAnExecutorThatBreaksItsContractIsAFault(t *testing.T) {
	for padTo, want := range map[int]string{0: "from 1 to 2", 3: "from 1 to 2", 1: "did not run the model"} {
		s := newScripted()
		s.executor = &idler{padTo: padTo}
		err := start(t, s, smallConfig()).Execute(stepOf(fresh(1, sequence(0, 15), plugin.Sampling{}, 0, 1, 2, 3)))
		assert.ErrorContains(t, err, want)
		assert.NotErrorIs(t, err, plugin.ErrRefused)
	}
}

func TestASteadyDecodeStepWaitsOnceAndAllocatesNothing(t *testing.T) {
	padded, _ := withReplayer(4)
	for _, s := range []*scripted{newScripted(), padded} {
		cfg := smallConfig()
		cfg.MaxModelLen, cfg.BlockSize = 128, 128
		h := start(t, s, cfg)
		h.run(stepOf(
			fresh(1, sequence(0, 3), plugin.Sampling{}, 0),
			fresh(2, sequence(4, 3), plugin.Sampling{Temperature: 0.7, TopP: 0.9, TopK: 30, Logprobs: true, TopLogprobs: 3}, 1),
			fresh(3, sequence(8, 3), plugin.Sampling{AllowedTokens: []int32{8, 9}, RepetitionPenalty: 1.2, LogitBias: map[int32]float32{8: 1}}, 2),
		))
		step := stepOf(cached(1, 3, 1), cached(2, 3, 1), cached(3, 3, 1))
		masks, waits := []plugin.Mask{{ID: 1, Words: []uint32{0xffff, 0}}}, s.waits
		// One run, after one to warm up, so that no allocation is averaged away.
		allocations := testing.AllocsPerRun(1, func() {
			for range 50 {
				if err := h.Execute(step); err != nil {
					t.Fatal(err)
				}
				if _, err := h.Sample(masks); err != nil {
					t.Fatal(err)
				}
				for i := range step.Cached {
					step.Cached[i].NumComputed++
				}
			}
		})
		assert.Zero(t, allocations)
		assert.Equal(t, 100, s.waits-waits)
	}
}

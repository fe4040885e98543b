package worker

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

// allowing returns a mask with a bit set for each list of tokens.
func allowing(id plugin.RequestID, sets ...[]int32) plugin.Mask {
	mask := plugin.Mask{ID: id, Words: make([]uint32, 2*len(sets))}
	for i, set := range sets {
		for _, token := range set {
			mask.Words[2*i+int(token)/32] |= 1 << (token % 32)
		}
	}
	return mask
}

func TestDraftsAreAcceptedUpToTheFirstThatDiffers(t *testing.T) {
	prompt, seeded := sequence(0, 3), plugin.Sampling{Temperature: 1, Seed: 9, Logprobs: true, TopLogprobs: 2}
	want := alone(t, prompt, seeded, 6)
	for accepted := range 4 {
		h, drafts := start(t, newScripted(), smallConfig()), slices.Clone(want[1:4])
		if accepted < 3 {
			drafts[accepted] = (drafts[accepted] + 1) % vocab
		}
		h.run(stepOf(fresh(1, prompt, seeded, 0, 1)))
		out := h.run(stepOf(drafted(1, 3, drafts...)))[1]
		assert.Equal(t, "SpecDecoding", h.last.AttentionState)
		assert.Equal(t, want[1:2+accepted], out.Tokens)
		require.Len(t, out.Logprobs, 1+accepted)
		requireScores(t, out.Logprobs, slices.Concat(prompt, want), 4, 2)
		assert.Equal(t, want[2+accepted:][:1], h.run(stepOf(cached(1, 4+accepted, 1)))[1].Tokens)
	}
}

func TestEachDraftMeetsThePenaltiesAndMinTokensOfItsPosition(t *testing.T) {
	h := start(t, newScripted(), smallConfig())
	// Token 1 leads once 3 tokens are out. Until then 2, 3 and 4 have a turn each.
	s := plugin.Sampling{LogitBias: map[int32]float32{1: 90, 2: 80, 3: 70, 4: 60, 5: 50}, PresencePenalty: 100, MinTokens: 3, StopTokens: []int32{1}}
	h.run(stepOf(fresh(1, sequence(10, 3), s, 0, 1)))
	assert.Equal(t, []int32{3, 4, 1, 5}, h.run(stepOf(drafted(1, 3, 3, 4, 1)))[1].Tokens)
}

func TestMasksApplyToTheirOwnRequestAndPosition(t *testing.T) {
	h, greedy := start(t, newScripted(), smallConfig()), plugin.Sampling{}
	out := h.run(stepOf(fresh(1, sequence(0, 3), greedy, 0, 1, 2), fresh(2, sequence(5, 3), greedy, 3, 4)), allowing(1, []int32{39}))
	assert.Equal(t, []int32{39}, out[1].Tokens)

	out = h.run(stepOf(drafted(1, 3, 33, 7), cached(2, 3, 1)), allowing(1, []int32{33}, []int32{7}, []int32{0}))
	assert.Equal(t, []int32{33, 7, 0}, out[1].Tokens)
	assert.Equal(t, alone(t, sequence(5, 3), greedy, 2)[1:], out[2].Tokens)

	// A grammar that has ended allows nothing after its last token.
	out = h.run(stepOf(drafted(1, 6, 2)), allowing(1, []int32{2}, nil))
	assert.Equal(t, plugin.RequestOutput{ID: 1, Tokens: []int32{2}}, out[1])

	tokens := []int32{0, 1, 2, 39, 33, 7, 0, 2}
	assert.Equal(t, alone(t, tokens, greedy, 1), h.run(stepOf(cached(1, 7, 1)))[1].Tokens, "a mask lasts one step")
}

func TestRefusedMasksLeaveTheStepWaiting(t *testing.T) {
	h, five := start(t, newScripted(), smallConfig()), []int32{5}
	require.NoError(t, h.Execute(stepOf(fresh(1, sequence(0, 3), plugin.Sampling{}, 0))))
	for want, masks := range map[string][]plugin.Mask{
		"request 2: the step does not schedule it": {allowing(1, five), allowing(2, five)},
		"request 1: it has another":                {allowing(1, five), allowing(1, five)},
		"it has 4 words, but needs 2":              {allowing(1, five, five)},
		"it has 0 words, but needs 2":              {{ID: 1}},
	} {
		_, err := h.Sample(masks)
		assert.ErrorContains(t, err, want)
		assert.ErrorIs(t, err, plugin.ErrRefused)
	}
	out, err := h.Sample(nil)
	require.NoError(t, err)
	assert.Equal(t, alone(t, sequence(0, 3), plugin.Sampling{}, 1), out.Requests[0].Tokens)
}

func TestBadLogitsFailOneRequestAlone(t *testing.T) {
	prompt, scored := sequence(5, 3), plugin.Sampling{Logprobs: true, PromptLogprobs: true}
	for _, c := range []struct {
		after int
		logit float64
		masks []plugin.Mask
		want  string
	}{
		{after: 3, logit: math.NaN(), want: "position 3: the model gave token 6 a logit of NaN"},
		{after: 3, logit: math.Inf(1), want: "a logit of +Inf"},
		{after: 2, logit: math.NaN(), want: "prompt position 2: the model gave token 6 a logit of NaN"},
		{after: 3, logit: math.Inf(-1), masks: []plugin.Mask{allowing(1, []int32{6})}, want: "no token is left"},
	} {
		s := newScripted()
		s.edit = func(d uint32, row []float32) {
			if d == digestOf(prompt[:c.after]...) {
				row[6] = float32(c.logit)
			}
		}
		h, want := start(t, s, smallConfig()), alone(t, sequence(9, 3), scored, 2)
		out := h.run(stepOf(fresh(1, prompt, scored, 0), fresh(2, sequence(9, 3), scored, 1)), c.masks...)
		assert.Contains(t, out[1].Failure, c.want)
		assert.Equal(t, plugin.RequestOutput{ID: 1, Failure: out[1].Failure}, out[1])
		assert.Equal(t, want[:1], out[2].Tokens)
		require.Len(t, out[2].PromptLogprobs, 2)
		requireScores(t, out[2].PromptLogprobs, sequence(9, 3), 1, 0)
		assert.Equal(t, want[1:], h.run(stepOf(1, cached(2, 3, 1)))[2].Tokens)
	}
}

func TestAnImpossiblePromptTokenScoresMinusInfinityAndTopKChangesNoLogprob(t *testing.T) {
	s, prompt := newScripted(), []int32{5, 6, 7}
	s.edit = func(d uint32, row []float32) {
		if d == digestOf(5) {
			row[6] = float32(math.Inf(-1))
		}
	}
	settings := plugin.Sampling{
		Temperature: 0.5, TopK: 1, LogitBias: map[int32]float32{3: 100},
		Logprobs: true, TopLogprobs: 1000, PromptLogprobs: true, TopPromptLogprobs: 3,
	}
	out := start(t, s, smallConfig()).run(stepOf(fresh(1, prompt, settings, 0)))[1]
	require.Len(t, out.PromptLogprobs, 2)
	assert.Equal(t, plugin.TokenLogprob{Token: 6, Logprob: float32(math.Inf(-1))}, out.PromptLogprobs[0].TokenLogprob)
	assert.Equal(t, vocab, out.PromptLogprobs[0].Rank)
	requireScores(t, out.PromptLogprobs[1:], prompt, 2, 3)
	require.Len(t, out.Logprobs, 1)
	requireScores(t, out.Logprobs, []int32{5, 6, 7, 3}, 3, vocab)
}

func TestALongPromptIsScoredInSlices(t *testing.T) {
	s, cfg, prompt := newScripted(), smallConfig(), sequence(0, 200)
	cfg.MaxModelLen, cfg.MaxNumBatchedTokens, cfg.BlockSize = 256, 256, 256
	out := start(t, s, cfg).run(stepOf(
		fresh(1, sequence(7, 5), plugin.Sampling{}, 0),
		fresh(2, prompt, plugin.Sampling{PromptLogprobs: true, TopPromptLogprobs: 2}, 1),
	))
	assert.Equal(t, 64, s.limits.MaxLogitsRows)
	assert.Empty(t, out[1].PromptLogprobs)
	require.Len(t, out[2].PromptLogprobs, 199)
	requireScores(t, out[2].PromptLogprobs, prompt, 1, 2)
	assert.Equal(t, alone(t, prompt, plugin.Sampling{}, 1), out[2].Tokens)
}

func TestSamplesOfOneSeedDifferAndRepeat(t *testing.T) {
	generate := func() (samples [3][]int32) {
		h, step := start(t, newScripted(), smallConfig()), stepOf()
		for i := range samples {
			s := plugin.Sampling{Temperature: 1, Seed: 31, SampleIndex: i}
			step.New = append(step.New, fresh(plugin.RequestID(i), []int32{4}, s, sequence(8*i, 8)...))
		}
		for c := 1; c <= 24; c++ {
			for id, out := range h.run(step) {
				samples[id] = append(samples[id], out.Tokens...)
			}
			step = stepOf(cached(0, c, 1), cached(1, c, 1), cached(2, c, 1))
		}
		return samples
	}
	samples := generate()
	assert.Equal(t, samples, generate())
	for i, sample := range samples {
		assert.Len(t, sample, 24)
		assert.NotEqual(t, samples[(i+1)%3], sample)
	}
}

package worker

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

type (
	newRequest    = plugin.NewRequest
	cachedRequest = plugin.CachedRequest
)

// badSteps maps what a refusal must say to an edit of a valid step, in which
// request 1 finishes, 4 is new with 3 tokens, and 2 and then 3 decode. Request 3
// has a prompt of 5 tokens from 20 on, one output token and 2 blocks.
func badSteps() map[string]func(*plugin.Step) {
	onNew := func(edit func(*newRequest)) func(*plugin.Step) { return func(s *plugin.Step) { edit(&s.New[0]) } }
	onCached := func(edit func(*cachedRequest)) func(*plugin.Step) {
		return func(s *plugin.Step) { edit(&s.Cached[1]) }
	}
	more := func(requests ...newRequest) func(*plugin.Step) {
		return func(s *plugin.Step) { s.New = append(s.New, requests...) }
	}
	greedy := plugin.Sampling{}
	return map[string]func(*plugin.Step){
		`the capability "teleport"`:                     func(s *plugin.Step) { s.Requires = append(s.Requires, "teleport") },
		"5 requests, but --max-num-seqs is 4":           more(fresh(5, sequence(0, 1), greedy, 9), fresh(6, sequence(0, 1), greedy, 10)),
		"17 tokens, but --max-num-batched-tokens is 16": more(fresh(5, sequence(0, 12), greedy, 9, 10, 11)),
		"new request 4: it is scheduled twice":          more(fresh(4, sequence(0, 1), greedy, 9)),
		"read 13 blocks in sum, but MaxBlocksPerStep is 12": onNew(func(n *newRequest) {
			*n = fresh(4, sequence(0, 30), greedy, sequence(0, 8)...)
			n.NumComputed, n.NumScheduled = 29, 1
		}),

		"new request 3: its id belongs to a request that has not finished": onNew(func(n *newRequest) { n.ID = 3 }),

		"its prompt is empty":                     onNew(func(n *newRequest) { n.Prompt = nil }),
		"token 40 in the prompt":                  onNew(func(n *newRequest) { n.Prompt[2] = 40 }),
		"token -1 in the output":                  onNew(func(n *newRequest) { n.Output = []int32{-1} }),
		"new request 4: temperature is NaN":       onNew(func(n *newRequest) { n.Sampling.Temperature = float32(math.NaN()) }),
		"token 40 in stop_token_ids":              onNew(func(n *newRequest) { n.Sampling.StopTokens = []int32{40} }),
		"31 tokens, but --max-model-len is 30":    onNew(func(n *newRequest) { n.Output = sequence(0, 28) }),
		"3 of its 3 tokens are said":              onNew(func(n *newRequest) { n.NumComputed = 3 }),
		"-1 of its 3 tokens are said":             onNew(func(n *newRequest) { n.NumComputed = -1 }),
		"0 tokens are scheduled":                  onNew(func(n *newRequest) { n.NumScheduled = 0 }),
		"4 tokens are scheduled, but from 1 to 3": onNew(func(n *newRequest) { n.NumScheduled = 4 }),
		"0 blocks, but 3 tokens need 1":           onNew(func(n *newRequest) { n.Blocks = nil }),
		"blocks for 2 cache groups":               onNew(func(n *newRequest) { n.Blocks = [][]int32{{8}, {9}} }),
		"block 12 is outside the pool of 12":      onNew(func(n *newRequest) { n.Blocks[0][0] = 12 }),
		"drafts follow 3 uncomputed tokens":       onNew(func(n *newRequest) { n.Drafts = []int32{1} }),
		"drafts reach 31 tokens": onNew(func(n *newRequest) {
			n.Prompt, n.Work = sequence(0, 30), plugin.Work{NumComputed: 29, NumScheduled: 2, Drafts: []int32{1}}
		}),

		"cached request 9: its id is unknown":          onCached(func(c *cachedRequest) { c.ID = 9 }),
		"cached request 2: it is scheduled twice":      onCached(func(c *cachedRequest) { c.ID = 2 }),
		"cached request 1: the same step finishes it":  onCached(func(c *cachedRequest) { c.ID = 1 }),
		"9223372036854775807 tokens are scheduled":     onCached(func(c *cachedRequest) { c.NumScheduled = math.MaxInt }),
		"block -1 is outside":                          onCached(func(c *cachedRequest) { c.Blocks = [][]int32{{-1}} }),
		"9 blocks, but --max-model-len 30 needs":       onCached(func(c *cachedRequest) { c.Blocks = [][]int32{sequence(0, 7)} }),
		"1 blocks, but 6 tokens need 2":                onCached(func(c *cachedRequest) { *c = resumed(cached(3, 0, 6, 9)) }),
		"2 blocks, but 9 tokens need 3":                onCached(func(c *cachedRequest) { *c = drafted(3, 5, 1, 2, 3) }),
		"4 drafts, but num_speculative_tokens is 3":    onCached(func(c *cachedRequest) { *c = drafted(3, 5, 1, 2, 3, 4) }),
		"token 99 in the drafts":                       onCached(func(c *cachedRequest) { *c = drafted(3, 5, 99) }),
		"its output count is -2":                       onCached(func(c *cachedRequest) { c.NumOutput = -2 }),
		"2 output tokens, but the worker would have 1": onCached(func(c *cachedRequest) { c.NumOutput = 2 }),
		"5 of its 5 tokens are said":                   onCached(func(c *cachedRequest) { c.NumOutput = 0 }),
		"1 output tokens, but the worker would have 2": onCached(func(c *cachedRequest) { c.Tokens, c.TokenStart, c.NumOutput = []int32{1}, 6, 1 }),
		"start at position 7, but the worker knows 6":  onCached(func(c *cachedRequest) { c.Tokens, c.TokenStart = []int32{1}, 7 }),
		"start at position -1":                         onCached(func(c *cachedRequest) { c.Tokens, c.TokenStart = []int32{1}, -1 }),
		"token 40 in the host's tokens":                onCached(func(c *cachedRequest) { c.Tokens, c.TokenStart = []int32{40}, 6 }),
		"6 computed tokens, but only 5 were":           onCached(func(c *cachedRequest) { c.Tokens, c.TokenStart, c.NumComputed = []int32{1}, 6, 6 }),

		"at position 2 the host has token 9, but the worker has 22": onCached(func(c *cachedRequest) { c.Tokens, c.TokenStart = []int32{21, 9}, 1 }),
	}
}

func TestARefusedStepChangesNothing(t *testing.T) {
	cfg, seeded := smallConfig(), plugin.Sampling{Temperature: 1, Seed: 5, FrequencyPenalty: 1}
	cfg.NumBlocks = 12
	begin := func() *harness {
		s := newScripted()
		s.layout.CountsSharedBlocks = true
		h := start(t, s, cfg)
		h.run(stepOf(fresh(1, sequence(0, 2), seeded, 0), fresh(2, sequence(10, 8), seeded, 1, 2), fresh(3, sequence(20, 5), seeded, 3, 4)))
		return h
	}
	valid := func() *plugin.Step {
		step := stepOf(1, fresh(4, sequence(30, 3), seeded, 11), cached(2, 8, 1, 0), cached(3, 5, 1))
		step.ID, step.Requires = 77, []plugin.Capability{plugin.GrammarMasks, plugin.VerifyDrafts}
		return step
	}
	h := begin()
	got, untouched := h.Worker.(*lookupDrafter).lead.runner.states, begin().Worker.(*lookupDrafter).lead.runner.states
	for want, edit := range badSteps() {
		step := valid()
		edit(step)
		err := h.Execute(step)
		require.ErrorIs(t, err, plugin.ErrRefused, want)
		assert.ErrorContains(t, err, "step 77: ")
		assert.ErrorContains(t, err, want)
		require.Equal(t, untouched.requests, got.requests, want)
		require.Equal(t, untouched.batch, got.batch, want)
	}
	out := h.run(valid())
	assert.Equal(t, alone(t, sequence(10, 8), seeded, 2)[1:], out[2].Tokens)
	assert.Equal(t, alone(t, sequence(20, 5), seeded, 2)[1:], out[3].Tokens)
	assert.Equal(t, alone(t, sequence(30, 3), seeded, 1), out[4].Tokens)
}

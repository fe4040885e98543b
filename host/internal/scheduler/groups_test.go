package scheduler

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

// hybrid has a full group and so many states.
func hybrid(states int) Config {
	cfg := roomy()
	cfg.Groups, cfg.MaxNumBatchedTokens = append(fullPool(512), group(plugin.RecurrentState, states)), 2048
	return cfg
}

// windowed has a full group, and so many blocks for a window of 128 tokens.
func windowed(blocks int) Config {
	cfg := roomy()
	cfg.Groups = append(fullPool(512), group(plugin.SlidingWindow, blocks))
	cfg.Groups[1].Window = 128
	return cfg
}

// cost runs a request alone, and returns its output and the prompt tokens that it computed.
func (h *harness) cost(r Request) (output []int32, computed int) {
	hits := h.Stats().PrefixHits
	h.Add(r)
	h.drain()
	require.Equal(h.worker.t, solo(r), h.outputs[r.ID])
	return h.outputs[r.ID], len(r.Prompt) - int(h.Stats().PrefixHits-hits)
}

func TestAWindowHoldsNoMoreBlocksAfterTwentyWindowsThanAfterTwo(t *testing.T) {
	const window, blocks = 64, 1000
	held := func(promptLen, maxTokens int) (most int) {
		cfg := roomy()
		cfg.Groups[0], cfg.MaxNumBatchedTokens = group(plugin.SlidingWindow, blocks), 32
		cfg.Groups[0].Window = window
		h := newHarness(t, cfg)
		h.Add(request(1, promptLen, maxTokens))
		for step := h.Schedule(); step != nil; step = h.Schedule() {
			most = max(most, int(h.Stats().KVUsage*blocks+0.5))
			h.complete(step)
		}
		return most
	}
	for _, windows := range []int{2, 20} {
		assert.Equal(t, (window+32)/16, held(windows*window, 1), "a window and a chunk, in a prefill of %d windows", windows)
		assert.Equal(t, window/16+1, held(1, windows*window), "a window that straddles a border, in a decode of %d windows", windows)
	}
}

func TestTheSecondTurnOfAChatRecomputesLittleOfTheFirst(t *testing.T) {
	drafting := hybrid(8)
	drafting.MaxDrafts = 3
	for name, c := range map[string]struct {
		cfg Config
		// kept counts the tokens of the first turn that begin the second, which has 2,000.
		kept, recomputed int
	}{
		// The first turn has a prompt of 1,700 tokens, and computes 199 more.
		"from the last border of the reply":        {hybrid(8), 1900, 2000 - 1888},
		"which may lie among drafts":               {drafting, 1900, 2000 - 1888},
		"from the prompt's end, without reasoning": {hybrid(8), 1697, 2000 - 1680},
		"with three states in all":                 {hybrid(3), 1697, 2000 - 1680},
		"with a window":                            {windowed(32), 1697, 2000 - 1696},
	} {
		h := newHarness(t, c.cfg)
		first, second := request(1, 1700, 200), request(7, 2000, 1)
		reply, _ := h.cost(first)
		copy(second.Prompt, slices.Concat(first.Prompt, reply)[:c.kept])
		second.Prompt[c.kept] = 5
		_, recomputed := h.cost(second)
		assert.Equal(t, c.recomputed, recomputed, name)
		assert.LessOrEqual(t, recomputed, 2000/4, name)
	}
}

func TestAFullCacheKeepsWhatItTakesToResumeAfterASharedPrefix(t *testing.T) {
	for name, cfg := range map[string]Config{"states": hybrid(8), "a window": windowed(40)} {
		h := newHarness(t, cfg)
		h.cost(request(9, 1000, 1))
		// The second request finds where the system prompt ends, and the later ones gain by it.
		for i, want := range []int{600, 600, 600 - 192, 600 - 192, 600 - 192} {
			r := request(i+2, 600, 3)
			copy(r.Prompt, request(1, 200, 1).Prompt)
			_, computed := h.cost(r)
			assert.Equal(t, want, computed, "%s: request %d", name, i)
		}
	}
}

func TestSamplesOfOnePromptWaitAStepForItsCheckpoint(t *testing.T) {
	h := newHarness(t, hybrid(16))
	r := request(1, 100, 3)
	for r.ID = 1; r.ID <= 3; r.ID++ {
		h.Add(r)
	}
	h.expect(t, []string{"1:0+80"}, []string{"1:80+20", "2:80+20", "3:80+20"})
}

func TestALongRequestEvictsNoOtherChatsStateOrWindow(t *testing.T) {
	for name, c := range map[string]struct {
		cfg        Config
		recomputed int
	}{"states": {hybrid(8), 100 - 80}, "a window": {windowed(40), 100 - 96}} {
		h := newHarness(t, c.cfg)
		r := request(1, 100, 1)
		h.cost(r)
		h.cost(request(2, 60*16, 60*16))
		r.ID = 3
		_, computed := h.cost(r)
		assert.Equal(t, c.recomputed, computed, name)
	}
}

func TestCheckpointsAndDraftsCostNoPreemption(t *testing.T) {
	cfg := hybrid(4)
	cfg.MaxDrafts = 3
	h := newHarness(t, cfg)
	for id := 1; id <= 4; id++ {
		h.Add(request(id, 50, 50))
	}
	h.expect(t, []string{"1:0+32", "2:0+32", "3:0+32", "4:0+32"})
	h.drain()
	assert.Zero(t, h.Stats().Preemptions)
}

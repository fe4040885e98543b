//go:build linux && cgo

package ascend

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

// sequence is a request, as the host of a workload sees it.
type sequence struct {
	prompt   []int32
	sampling plugin.Sampling
	// joins is the first step that may schedule it, and length its output's.
	joins, length int
	// shared holds the blocks of a prefix that is in the cache already.
	shared []int32
	// mask, if set, gives the mask for a position. guesses, if set, is what it drafts from.
	mask    func(position int) []uint32
	guesses []int32

	id       plugin.RequestID
	blocks   []int32
	computed int
	output   []int32
	failure  string
}

func (s *sequence) done() bool { return len(s.output) == s.length || s.failure != "" }

// workload plays the host, first come first served. It never frees a block.
type workload struct {
	running
	t         testing.TB
	sequences []*sequence
	steps     int
	nextBlock int32
	masks     []plugin.Mask
	// states counts the steps, and counters sums their counters.
	states, counters map[string]int
	// decodeSizes lists the number of requests in each DecodeOnly step.
	decodeSizes []int
}

func newWorkload(t testing.TB, cfg plugin.Config, sequences ...sequence) *workload {
	w := &workload{running: startWorker(t, cfg), t: t, states: map[string]int{}, counters: map[string]int{}}
	w.add(sequences...)
	return w
}

func (w *workload) add(sequences ...sequence) {
	for _, s := range sequences {
		s.id, s.blocks, s.computed = plugin.RequestID(len(w.sequences)), slices.Clone(s.shared), len(s.shared)*blockSize
		w.sequences = append(w.sequences, &s)
	}
}

func (w *workload) schedule() (step plugin.Step) {
	budget := w.cfg.MaxNumBatchedTokens
	w.masks = nil
	for _, s := range w.sequences {
		if s.joins > w.steps || s.done() || budget == 0 || len(step.New)+len(step.Cached) == w.cfg.MaxNumSeqs {
			continue
		}
		work := plugin.Work{NumComputed: s.computed, NumScheduled: min(budget, len(s.prompt)+len(s.output)-s.computed)}
		if n := len(s.output); n > 0 && s.guesses != nil {
			work.Drafts = s.guesses[n:min(n+w.cfg.NumSpeculativeTokens, s.length-1)]
			work.NumScheduled += len(work.Drafts)
		}
		if s.mask != nil {
			mask := plugin.Mask{ID: s.id}
			for i := range 1 + len(work.Drafts) {
				mask.Words = append(mask.Words, s.mask(len(s.output)+i)...)
			}
			w.masks = append(w.masks, mask)
		}
		held := len(s.blocks)
		for ; len(s.blocks)*blockSize < s.computed+work.NumScheduled; w.nextBlock++ {
			s.blocks = append(s.blocks, w.nextBlock)
		}
		if s.computed == len(s.shared)*blockSize {
			step.New = append(step.New, plugin.NewRequest{ID: s.id, Work: work, Prompt: s.prompt, Sampling: s.sampling, Blocks: w.newBlocks(s, 0)})
		} else {
			step.Cached = append(step.Cached, plugin.CachedRequest{ID: s.id, Work: work, NumOutput: plugin.NotCarried, Blocks: w.newBlocks(s, held)})
		}
		s.computed, budget = s.computed+work.NumScheduled, budget-work.NumScheduled
	}
	return step
}

// newBlocks lists, for each group, what a step sends of a request that held so many blocks.
// All groups use the same ids, and a state stays in the block of its request's id.
func (w *workload) newBlocks(s *sequence, held int) (lists [][]int32) {
	for _, g := range w.groups {
		switch own := int32(s.id); {
		case g.Kind != plugin.RecurrentState:
			lists = append(lists, s.blocks[held:])
		case s.computed == 0:
			lists = append(lists, []int32{plugin.NoBlock, own})
		default:
			lists = append(lists, []int32{own, own})
		}
	}
	return lists
}

// advance runs one step.
func (w *workload) advance() {
	step := w.schedule()
	w.steps++
	require.NoError(w.t, w.Execute(&step))
	if step.Empty() {
		return
	}
	out, err := w.Sample(w.masks)
	require.NoError(w.t, err)
	for _, r := range out.Requests {
		s := w.sequences[r.ID]
		s.output, s.failure = append(s.output, r.Tokens...), r.Failure
		s.computed = min(s.computed, len(s.prompt)+len(s.output)-1)
	}
	for _, c := range out.Counters {
		w.counters[c.Name] += int(c.Delta)
	}
	if w.states[out.AttentionState]++; out.AttentionState == "DecodeOnly" {
		w.decodeSizes = append(w.decodeSizes, len(out.Requests))
	}
}

// finish runs every request to its end, and returns their outputs.
func (w *workload) finish() (outputs [][]int32) {
	for _, s := range w.sequences {
		for !s.done() {
			w.advance()
		}
		outputs = append(outputs, s.output)
	}
	return outputs
}

// prompt returns n ordinary tokens that differ with the seed.
func prompt(seed, n int) []int32 {
	tokens := make([]int32, n)
	for i := range tokens {
		tokens[i] = int32(10 + (seed*131+i*i*7+i*seed)%240)
	}
	return tokens
}

package worker

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/plugin"
)

// sequenceState is a random host's view of one request.
type sequenceState struct {
	id       plugin.RequestID
	sampling plugin.Sampling
	// want is the prompt and the output of a run alone, of which the host has known.
	want             []int32
	numPrompt, known int
	computed         int
	blocks           []int32
	// scored is the next prompt position that is due a logprob.
	scored             int
	started, preempted bool
}

// randomHost makes valid steps of every kind.
type randomHost struct {
	t        *rapid.T
	cfg      plugin.Config
	free     []int32
	running  []*sequenceState
	finished []plugin.RequestID
}

func (h *randomHost) draw(name string, low, high int) int {
	return rapid.IntRange(low, high).Draw(h.t, name)
}

func (h *randomHost) newSequence(id plugin.RequestID) *sequenceState {
	s := plugin.Sampling{
		Temperature: float32(h.draw("temperature", 0, 1)), TopP: 0.9, Seed: uint64(h.draw("seed", 0, 99)),
		FrequencyPenalty: float32(h.draw("penalty", 0, 1)), MinTokens: h.draw("min tokens", 0, 4), StopTokens: sequence(0, 20),
		Logprobs: true, TopLogprobs: int(id % 3), PromptLogprobs: true, TopPromptLogprobs: 1,
	}
	prompt := sequence(h.draw("first token", 0, 39), h.draw("prompt", 1, 20))
	want := slices.Concat(prompt, alone(h.t, prompt, s, h.draw("output", 1, 10)))
	return &sequenceState{id: id, sampling: s, want: want, numPrompt: len(prompt), known: len(prompt), scored: 1}
}

func (h *randomHost) release(s *sequenceState) {
	h.free, s.blocks, s.computed = append(h.free, s.blocks...), nil, 0
}

// schedule adds some of a request's work to the step, and returns it.
func (h *randomHost) schedule(step *plugin.Step, s *sequenceState, budget int) plugin.Work {
	left := s.known - s.computed
	w := plugin.Work{NumComputed: s.computed, NumScheduled: min(left, budget, h.draw("chunk", 1, 12))}
	if w.NumScheduled == left {
		w.Drafts = slices.Clone(s.want[s.known:][:min(h.draw("drafts", 0, 3), budget-left, len(s.want)-s.known-1)])
		if wrong := h.draw("wrong draft", 0, 4); wrong < len(w.Drafts) {
			w.Drafts[wrong] = (w.Drafts[wrong] + 1) % vocab
		}
		w.NumScheduled += len(w.Drafts)
	}
	held := len(s.blocks)
	for len(s.blocks)*h.cfg.BlockSize < w.NumComputed+w.NumScheduled {
		s.blocks, h.free = append(s.blocks, h.free[len(h.free)-1]), h.free[:len(h.free)-1]
	}
	added := s.blocks[held:]
	if !s.started {
		n := fresh(s.id, s.want[:s.numPrompt], s.sampling, added...)
		n.Work, n.Output = w, s.want[s.numPrompt:s.known]
		step.New = append(step.New, n)
	} else {
		c := cached(s.id, 0, 0, added...)
		c.Work, c.Resumed = w, s.preempted
		switch h.draw("carried", 0, 2) {
		case 1:
			c.Tokens, c.TokenStart = s.want[s.computed:s.known], s.computed
		case 2:
			c.NumOutput = s.known - s.numPrompt
		}
		step.Cached = append(step.Cached, c)
	}
	s.started, s.preempted = true, false
	return w
}

func (h *randomHost) nextStep() (*plugin.Step, map[*sequenceState]plugin.Work) {
	step, work := &plugin.Step{Finished: h.finished}, map[*sequenceState]plugin.Work{}
	h.finished = nil
	budget := h.cfg.MaxNumBatchedTokens
	for _, s := range h.running {
		switch h.draw("event", 0, 15) {
		case 9, 10:
			continue
		case 11:
			h.release(s)
			s.preempted = true
		case 12: // As after a restart.
			h.release(s)
			step.Finished, s.started, s.scored = append(step.Finished, s.id), false, 1
		}
		if budget > 0 && len(work) < h.cfg.MaxNumSeqs {
			work[s] = h.schedule(step, s, budget)
			budget -= work[s].NumScheduled
		}
	}
	return step, work
}

func (h *randomHost) receive(s *sequenceState, w plugin.Work, out plugin.RequestOutput) {
	end, gained := w.NumComputed+w.NumScheduled, 0
	if end >= s.known {
		for gained = 1; gained <= len(w.Drafts) && w.Drafts[gained-1] == s.want[s.known+gained-1]; {
			gained++
		}
	}
	require.True(h.t, slices.Equal(s.want[s.known:s.known+gained], out.Tokens), "request %d got %v", s.id, out.Tokens)
	require.Len(h.t, out.Logprobs, gained)
	requireScores(h.t, out.Logprobs, s.want, s.known, s.sampling.TopLogprobs)

	require.Len(h.t, out.PromptLogprobs, max(min(end+1, s.numPrompt)-s.scored, 0))
	if len(out.PromptLogprobs) > 0 {
		require.Equal(h.t, s.scored, out.PromptLogprobsStart)
		requireScores(h.t, out.PromptLogprobs, s.want, s.scored, 1)
	}
	s.scored += len(out.PromptLogprobs)
	s.known += gained
	s.computed = min(end, s.known-1)
	if s.known == len(s.want) {
		h.release(s)
		h.finished = append(h.finished, s.id)
		h.running = slices.DeleteFunc(h.running, func(r *sequenceState) bool { return r == s })
	}
}

func TestAnyScheduleGivesEachRequestTheOutputOfARunAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		host := &randomHost{t: t, cfg: smallConfig(), free: sequence(0, 40)}
		host.cfg.NumBlocks = 40
		s := newScripted()
		if rapid.Bool().Draw(t, "padded") {
			s, _ = withReplayer(2, 4)
		}
		s.layout.KernelBlockSize = host.draw("kernel block size", 0, 2)
		for id := range host.draw("requests", 1, 5) {
			host.running = append(host.running, host.newSequence(plugin.RequestID(id)))
		}
		for h := start(t, s, host.cfg); len(host.running) > 0; {
			step, work := host.nextStep()
			out := h.run(step)
			for _, s := range slices.Clone(host.running) {
				if w, ok := work[s]; ok {
					host.receive(s, w, out[s.id])
				}
			}
		}
	})
}

package scheduler

import (
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// check verifies that out is a possible answer to the oldest step in flight. A plugin
// is another vendor's code, and nothing that it returns is used unchecked.
func (s *Scheduler) check(out *plugin.Output) error {
	step := &s.flights[0]
	if out.StepID != step.id {
		return fmt.Errorf("step %d was answered as step %d", step.id, out.StepID)
	}
	seen := make(map[plugin.RequestID]struct{}, len(out.Requests))
	for i := range out.Requests {
		result := &out.Requests[i]
		a, scheduled := step.work[result.ID]
		if _, twice := seen[result.ID]; twice || !scheduled {
			return fmt.Errorf("step %d: the output has request %d twice, or unscheduled", step.id, result.ID)
		}
		seen[result.ID] = struct{}{}
		if result.Failure != "" || a.isMoot() {
			continue
		}
		if err := errors.Join(s.checkTokens(a, result), s.checkPromptLogprobs(a, result)); err != nil {
			return fmt.Errorf("step %d, request %d: %w", step.id, result.ID, err)
		}
	}
	for id, a := range step.work {
		if _, answered := seen[id]; !answered && !a.isMoot() {
			return fmt.Errorf("step %d has %d requests, but its output has %d", step.id, len(step.work), len(out.Requests))
		}
	}
	for _, draft := range out.Drafts {
		if _, scheduled := step.work[draft.ID]; !scheduled {
			return fmt.Errorf("step %d: drafts for request %d, which was not scheduled", step.id, draft.ID)
		}
		if err := s.checkRange(draft.Tokens...); err != nil {
			return fmt.Errorf("step %d, drafts of request %d: %w", step.id, draft.ID, err)
		}
	}
	return nil
}

// isMoot reports whether the sequence ended before its work was known. The plugin may leave it out.
func (a assignment) isMoot() bool { return a.ahead && a.seq.status == finished }

func (s *Scheduler) checkTokens(a assignment, result *plugin.RequestOutput) error {
	least, most, vector := 1, 1+len(a.Drafts), 0
	if a.NumComputed+a.NumScheduled < len(a.seq.tokens) {
		least, most = 0, 0
	} else if vector = s.cfg.VectorSize; vector > 0 {
		least, most = 0, 0
	}
	if len(result.Vector) != vector || slices.ContainsFunc(result.Vector, func(v float32) bool { return v-v != 0 }) {
		return fmt.Errorf("a vector of %d came back where one of %d finite numbers was due", len(result.Vector), vector)
	}
	n := len(result.Tokens)
	if n < least || n > most {
		return fmt.Errorf("%d tokens came back where %d to %d were due", n, least, most)
	}
	if n > 1 && !slices.Equal(result.Tokens[:n-1], a.Drafts[:n-1]) {
		return fmt.Errorf("accepted tokens %v are not the drafts %v", result.Tokens[:n-1], a.Drafts)
	}
	if err := s.checkRange(result.Tokens...); err != nil || !a.seq.Sampling.Logprobs {
		return err
	}
	return s.checkLogprobs(result.Logprobs, result.Tokens)
}

func (s *Scheduler) checkPromptLogprobs(a assignment, result *plugin.RequestOutput) error {
	seq, scored := a.seq, a.seq.scored
	if n := len(result.PromptLogprobs); n > 0 {
		start := result.PromptLogprobsStart
		if start < 1 || start > scored || start+n > len(seq.Prompt) {
			return fmt.Errorf("%d prompt logprobs from position %d, but position %d of %d is next", n, start, scored, len(seq.Prompt))
		}
		if err := s.checkLogprobs(result.PromptLogprobs, seq.Prompt[start:start+n]); err != nil {
			return err
		}
		scored = max(scored, start+n)
	}
	if len(result.Tokens) > 0 && scored < len(seq.Prompt) {
		return fmt.Errorf("a token came before the prompt logprobs from position %d on", scored)
	}
	return nil
}

func (s *Scheduler) checkLogprobs(logprobs []plugin.Logprobs, tokens []int32) error {
	if len(logprobs) != len(tokens) {
		return fmt.Errorf("%d logprobs for %d tokens", len(logprobs), len(tokens))
	}
	for i, scores := range logprobs {
		if scores.Token != tokens[i] {
			return fmt.Errorf("a logprob of token %d stands for token %d", scores.Token, tokens[i])
		}
		for _, top := range scores.Top {
			if err := s.checkRange(top.Token); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Scheduler) checkRange(tokens ...int32) error {
	for _, token := range tokens {
		if token < 0 || int(token) >= s.cfg.VocabSize {
			return fmt.Errorf("token %d is outside the vocabulary of %d", token, s.cfg.VocabSize)
		}
	}
	return nil
}

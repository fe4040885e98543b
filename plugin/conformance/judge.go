package conformance

import (
	"fmt"
	"slices"
	"strings"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

// judge holds a step's output to the contract and the reference, and adds it to
// the requests.
func (d *driver) judge(p *plan, out *plugin.Output) {
	d.require(len(out.Requests) == len(p.shares), "%v schedules %d requests, but its output has %d", p, len(p.shares), len(out.Requests))
	for _, s := range p.shares {
		i := slices.IndexFunc(out.Requests, func(o plugin.RequestOutput) bool { return o.ID == s.id })
		d.require(i >= 0, "%v schedules request %d, but its output lacks it", p, s.id)
		v := verdict{driver: d, share: s, plan: p, state: out.AttentionState}
		v.judgePrompt(&out.Requests[i])
		if d.config.Pooling != "" {
			v.judgeVector(&out.Requests[i])
		} else {
			v.judgeTokens(&out.Requests[i])
		}
		d.keepStates(s, max(len(out.Requests[i].Tokens)-1, 0))
		// A rejected draft's keys are void.
		s.computed, s.proposed = min(s.computed, len(s.tokens)-1), nil
		s.ended = out.Requests[i].Failure != "" || slices.ContainsFunc(out.Requests[i].Tokens, func(t int32) bool { return slices.Contains(s.sampling.StopTokens, t) })
	}
	for _, draft := range out.Drafts {
		i := slices.IndexFunc(p.shares, func(s share) bool { return s.id == draft.ID })
		d.require(i >= 0 && len(draft.Tokens) <= d.config.NumSpeculativeTokens && !slices.ContainsFunc(draft.Tokens, d.outsideVocabulary),
			"%v proposes %+v, but drafts are at most %d tokens of the vocabulary, for a request of the step", p, draft, d.config.NumSpeculativeTokens)
		p.shares[i].proposed = draft.Tokens
	}
}

func (d *driver) outsideVocabulary(token int32) bool {
	return token < 0 || int(token) >= d.model.VocabSize
}

// verdict judges one request's part of an output.
type verdict struct {
	*driver
	share
	plan  *plan
	state string
}

// require says where in the conversation the fault showed.
func (v verdict) require(ok bool, format string, args ...any) {
	if !ok {
		v.failf("%s (request %d of %v: %d computed, %d scheduled, blocks %v of %d tokens; %d in the batch; %s)",
			fmt.Sprintf(format, args...), v.id, v.plan, v.NumComputed, v.NumScheduled,
			strings.TrimSuffix(fmt.Sprint(v.blocks)[1:], "]"), v.config.BlockSize, len(v.plan.shares), v.state)
	}
}

func (v verdict) judgeTokens(out *plugin.RequestOutput) {
	if out.Failure != "" {
		v.require(v.yields && v.deadEnd(), "the request failed for no reason: %s", out.Failure)
		v.require(len(out.Tokens) == 0, "the request failed, but also gained the tokens %v", out.Tokens)
		return
	}
	if !v.yields {
		v.require(len(out.Tokens) == 0, "the request gained %v before all its %d known tokens, earlier output included, were computed", out.Tokens, len(v.tokens))
		return
	}
	v.require(len(out.Tokens) > 0, "the request gained no token, although the step reaches the last of its %d: "+
		"the worker seems to hold more, as when an echoed token is stored twice", len(v.tokens))
	scores := 0
	if v.sampling.Logprobs {
		scores = len(out.Tokens)
	}
	v.require(len(out.Logprobs) == scores, "%d tokens have %d logprobs, not %d", len(out.Tokens), len(out.Logprobs), scores)

	for i, token := range out.Tokens {
		position := len(v.tokens)
		v.require(!v.outsideVocabulary(token), "token %d is outside the vocabulary of %d", token, v.model.VocabSize)
		accepted := i < len(v.Drafts) && token == v.Drafts[i]
		v.require(accepted == (i < len(out.Tokens)-1),
			"the drafts %v gave the tokens %v, but a step goes on exactly as long as its tokens equal the drafts", v.Drafts, out.Tokens)
		if v.sampling.Logprobs {
			v.judgeLogprobs(position, token, out.Logprobs[i], v.sampling.TopLogprobs)
			v.logprobs = append(v.logprobs, out.Logprobs[i])
		}
		objection := v.objection(token)
		v.require(objection == "", "token %d was picked at position %d, but %s", token, position, objection)
		v.tokens = append(v.tokens, token)
	}
}

// judgePrompt lets a worker report a position at any time before the first token.
func (v verdict) judgePrompt(out *plugin.RequestOutput) {
	if !v.sampling.PromptLogprobs {
		v.require(len(out.PromptLogprobs) == 0, "%d prompt logprobs came unasked", len(out.PromptLogprobs))
		return
	}
	first := v.numHit + 1
	for i, score := range out.PromptLogprobs {
		position := out.PromptLogprobsStart + i
		_, again := v.promptLogprobs[position]
		v.require(!again, "prompt position %d was reported twice", position)
		v.require(position >= first && position < v.numPrompt,
			"prompt position %d was reported, but only %d to %d can be", position, first, v.numPrompt-1)
		v.judgeLogprobs(position, v.tokens[position], score, v.sampling.TopPromptLogprobs)
		v.promptLogprobs[position] = score
	}
	if v.yields {
		v.require(len(v.promptLogprobs) >= v.numPrompt-first,
			"only %d of the prompt positions %d to %d were reported", len(v.promptLogprobs), first, v.numPrompt-1)
	}
}

// judgeLogprobs checks the score of the token at a position.
func (v verdict) judgeLogprobs(position int, token int32, got plugin.Logprobs, top int) {
	want := v.ownModel.Predict(v.tokens[:position])
	v.require(got.Token == token, "the logprob at position %d is for token %d, not %d", position, got.Token, token)
	v.require(len(got.Top) == top, "position %d has %d top logprobs, not %d", position, len(got.Top), top)
	for _, t := range append([]plugin.TokenLogprob{got.TokenLogprob}, got.Top...) {
		v.require(!v.outsideVocabulary(t.Token), "a top logprob at position %d is for token %d", position, t.Token)
		v.require(v.near(t.Logprob, want.Logprobs[t.Token]),
			"at position %d token %d has the logprob %.4f, but %.4f in the reference, and %s may be off by %g",
			position, t.Token, t.Logprob, want.Logprobs[t.Token], v.precision(), v.tolerance())
	}
	v.require(v.mayRank(want, token, got.Rank), "at position %d token %d has rank %d, but %d in the reference",
		position, token, got.Rank, 1+slices.Index(want.Ranked, token))
	for i, t := range got.Top {
		repeated := slices.ContainsFunc(got.Top[:i], func(u plugin.TokenLogprob) bool { return u.Token == t.Token })
		v.require(!repeated && v.mayRank(want, t.Token, i+1) && (i == 0 || t.Logprob <= got.Top[i-1].Logprob),
			"at position %d the top logprobs are %v, but the likeliest tokens are %v", position, got.Top, want.Ranked[:top])
	}
}

// mayRank reports whether rounding could put a token at a rank.
func (d *driver) mayRank(p *reference.Prediction, token int32, rank int) bool {
	if rank < 1 || rank > len(p.Ranked) {
		return false
	}
	gap := p.Logits[token] - p.Logits[p.Ranked[rank-1]]
	return max(gap, -gap) <= d.tolerance()
}

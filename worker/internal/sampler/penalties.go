package sampler

import (
	"cmp"

	"github.com/belay-engine/belay/plugin"
)

// penalties counts a request's distinct tokens, each new one once.
type penalties struct {
	repetition, frequency, presence float64

	counted int // leading tokens of the request that are in seen
	seen    []seenToken
	index   map[int32]int // into seen
}

type seenToken struct{ token, timesInOutput int32 }

// newPenalties returns nil if all three are off.
func newPenalties(s *plugin.Sampling) *penalties {
	repetition := cmp.Or(s.RepetitionPenalty, 1)
	if repetition == 1 && s.FrequencyPenalty == 0 && s.PresencePenalty == 0 {
		return nil
	}
	return &penalties{
		repetition: float64(repetition),
		frequency:  float64(s.FrequencyPenalty),
		presence:   float64(s.PresencePenalty),
		index:      map[int32]int{},
	}
}

func (p *penalties) reset() {
	p.counted, p.seen = 0, p.seen[:0]
	clear(p.index)
}

// count takes in the tokens that are new since the last call.
func (p *penalties) count(tokens []int32, numPrompt int) {
	if p.repetition == 1 {
		p.counted = max(p.counted, numPrompt)
	}
	for ; p.counted < len(tokens); p.counted++ {
		token := tokens[p.counted]
		i, ok := p.index[token]
		if !ok {
			i = len(p.seen)
			p.index[token] = i
			p.seen = append(p.seen, seenToken{token: token})
		}
		if p.counted >= numPrompt {
			p.seen[i].timesInOutput++
		}
	}
}

func (p *penalties) apply(r *row) {
	for _, s := range p.seen {
		logit := float64(r.logits[s.token])
		if logit > 0 {
			logit /= p.repetition
		} else {
			logit *= p.repetition
		}
		r.set(s.token, logit-p.of(s))
	}
}

// of returns the frequency and presence penalty of a token.
func (p *penalties) of(s seenToken) float64 {
	if s.timesInOutput == 0 {
		return 0
	}
	return p.frequency*float64(s.timesInOutput) + p.presence
}

// withDrafts returns a token's count as it would be if the drafts were output.
func (p *penalties) withDrafts(token int32, drafts []int32) seenToken {
	s := seenToken{token: token}
	if i, ok := p.index[token]; ok {
		s = p.seen[i]
	}
	for _, draft := range drafts {
		s.timesInOutput += int32(oneIf(draft == token))
	}
	return s
}

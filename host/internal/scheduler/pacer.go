package scheduler

import (
	"math"
	"time"
)

const (
	// pace is how many decode steps' time a step with prefill should take. A step's fixed
	// cost is at most one of those, so chunking adds about 1/pace to a prefill.
	pace = 16
	// probeInterval is how many steps in a row may cut a prefill short before one only
	// decodes. That keeps the time of a decode step known as the batch changes.
	probeInterval = 8
	// doublingPosition is where attention is taken to double a token's cost. In most
	// models that comes later, which only makes the first chunk after a long prefix smaller.
	doublingPosition = 2048
)

// pacer sizes prefill chunks from measured step times, so that a long prompt does not
// freeze the sequences that are decoding. It counts work in tokens at position 0.
type pacer struct {
	// minChunk is the fewest tokens that a step may prefill. Zero turns pacing off.
	minChunk int

	// decodeTimes holds the last two steps that only decoded. The shorter counts, so
	// that one slow step does not allow a long chunk.
	decodeTimes [2]time.Duration
	// rate is the work done in a second by the last step that prefilled, or 0.
	rate float64
	// cutSteps counts the steps in a row that cut a prefill short.
	cutSteps int

	step pacedStep
}

// pacedStep is the prefill of the step that is being scheduled, or of one in flight.
type pacedStep struct {
	maxWork, work     float64
	minTokens, tokens int
	wasCut            bool
}

func tokenCost(position int) float64 { return 1 + float64(position)/doublingPosition }

// begin starts a step. With nothing decoding, there is nobody to make way for.
func (p *pacer) begin(decoding bool) {
	usual := min(p.decodeTimes[0], p.decodeTimes[1])
	switch {
	case p.minChunk == 0 || !decoding:
		p.step = pacedStep{minTokens: math.MaxInt}
	case p.cutSteps >= probeInterval, p.cutSteps > 0 && usual == 0:
		p.step = pacedStep{}
	default:
		p.step = pacedStep{minTokens: p.minChunk, maxWork: pace * usual.Seconds() * p.rate}
	}
}

// allow returns how many of the wanted tokens, from a position on, the step may still prefill.
func (p *pacer) allow(position, wanted int) int {
	s := &p.step
	inTime := min((s.maxWork-s.work)/tokenCost(position), float64(wanted))
	allowed := min(max(int(inTime), s.minTokens-s.tokens, 0), wanted)
	s.wasCut = s.wasCut || allowed < wanted
	return allowed
}

// isPacing reports whether the step makes way for sequences that decode.
func (p *pacer) isPacing() bool { return p.step.minTokens < math.MaxInt }

// hasRoom reports whether another sequence may start its prefill in the step.
func (p *pacer) hasRoom() bool { return !p.step.wasCut && p.allow(0, 1) > 0 }

// add counts a chunk that has joined the step. A single token costs what decoding does.
func (p *pacer) add(position, tokens int) {
	if tokens > 1 {
		p.step.tokens += tokens
		p.step.work += float64(tokens) * tokenCost(position)
	}
}

// observe learns from the time that the step took. The rate includes the step's fixed
// cost, so it is too low after a small chunk, and chunks grow until a step takes its time.
func (p *pacer) observe(s pacedStep, took time.Duration) {
	if p.cutSteps++; s.tokens == 0 || !s.wasCut {
		p.cutSteps = 0
	}
	switch {
	case s.tokens == 0 && p.decodeTimes[0] == 0:
		p.decodeTimes = [2]time.Duration{took, took}
	case s.tokens == 0:
		p.decodeTimes = [2]time.Duration{took, p.decodeTimes[0]}
	case s.tokens >= p.minChunk && took > 0:
		p.rate = s.work / took.Seconds()
	}
}

package sampler

import (
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

// Adjustments describes requests' controls to a [device.Adjuster]. The zero value is
// ready, and reuses its memory after each Reset.
type Adjustments struct {
	made []*adjustment
	used int
	// places has, by token, one more than its index in the edits being listed, or else 0.
	places []int32
}

type adjustment struct {
	device.Adjustment
	// both holds the tokens that a mask and the request's own list allow.
	both []uint32
}

// Reset ends the life of the adjustments made so far.
func (a *Adjustments) Reset() { a.used = 0 }

// Want is [Controls.Want] for the position after tokens and then drafts, on a device that
// adjusts. Its kind is the same at every position. The mask must stay as it is until Reset.
//
// The device's logits are those of [Sampler.Pick], except that it rounds a frequency and
// presence penalty to float32 before it subtracts it, and the logit too.
func (a *Adjustments) Want(c *Controls, tokens, drafts []int32, mask []uint32) device.Want {
	if c.logprobs {
		return device.Want{Kind: device.WantRow}
	}
	want := c.reduction()
	if mask == nil && !c.adjusts(len(tokens)+len(drafts)) {
		return want
	}
	if a.used == len(a.made) {
		a.made = append(a.made, &adjustment{})
	}
	own := a.made[a.used]
	a.used++
	own.allow(mask, c.allowed)
	a.listEdits(own, c, tokens, drafts)
	want.Adjustment = &own.Adjustment
	return want
}

func (a *adjustment) allow(mask, listed []uint32) {
	switch {
	case mask == nil:
		a.Allowed = listed
	case listed == nil:
		a.Allowed = mask
	default:
		a.both = a.both[:0]
		for i, word := range mask {
			a.both = append(a.both, word&listed[i])
		}
		a.Allowed = a.both
	}
}

func (a *Adjustments) listEdits(own *adjustment, c *Controls, tokens, drafts []int32) {
	own.Edits = own.Edits[:0]
	for _, b := range c.biases {
		a.edit(own, b.token).Bias = b.value
	}
	if c.barsStops(len(tokens) + len(drafts)) {
		for _, token := range c.stopTokens {
			a.edit(own, token).Bias = float32(math.Inf(-1))
		}
	}
	if p := c.penalties; p != nil {
		penalize := func(s seenToken) {
			e := a.edit(own, s.token)
			e.Repetition, e.Penalty = float32(p.repetition), float32(p.of(s))
		}
		p.count(tokens, c.numPrompt)
		for _, s := range p.seen {
			penalize(s)
		}
		// The drafts stay out of the request's counts, as they may be rejected.
		for _, token := range drafts {
			penalize(p.withDrafts(token, drafts))
		}
	}
	for _, e := range own.Edits {
		a.places[e.Token] = 0
	}
}

// edit returns the token's edit, which at first changes nothing.
func (a *Adjustments) edit(own *adjustment, token int32) *device.Edit {
	if missing := int(token) + 1 - len(a.places); missing > 0 {
		a.places = append(a.places, make([]int32, missing)...)
	}
	if a.places[token] == 0 {
		own.Edits = append(own.Edits, device.Edit{Token: token, Repetition: 1})
		a.places[token] = int32(len(own.Edits))
	}
	return &own.Edits[a.places[token]-1]
}

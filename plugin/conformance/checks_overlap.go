package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// overlapRevision is the first that carries [plugin.Overlap].
const overlapRevision = 4

// overlapChecks schedule requests [plugin.CachedRequest.Ahead].
func overlapChecks() []check {
	checks := []check{
		{name: "decode", suspect: "answers out of order, or a step that begins before the last one's token is known", run: func(d *driver) {
			d.overlap(4, 0, d.add(d.text(0, max(d.config.BlockSize-2, 1)), greedy()).rest(), d.add(d.text(1, 3), greedy()).rest())
		}},
		{name: "against_in_turn", suspect: "penalties or random numbers that miss the token of the step in flight", run: againstInTurn},
		{name: "stop_token", suspect: "a request that is not left out after one of its stop tokens", run: func(d *driver) {
			stopping, other := d.add(d.text(0, 3), stopsAtThird()), d.add(d.text(1, 4), greedy())
			d.overlap(5, 0, stopping.rest(), other.rest())
			// The last of these steps has no request left.
			d.overlap(3, 0, d.add(d.text(0, 3), stopsAtThird()).rest())
			d.generate(1, other)
		}},
		{name: "failure", needs: plugin.GrammarMasks, suspect: "a request that is not left out after it has failed", run: func(d *driver) {
			requests := d.crowd(2)
			requests[0].grammar = func(int, int32) bool { return false }
			d.overlap(2, 0, requests[0].rest(), requests[1].rest())
		}},
		{name: "abort", suspect: "a finished request's blocks, id or stop tokens, which pass on only after its step in flight", run: abortInFlight},
		{name: "refusals", suspect: "a request that is ahead, and is not checked against its last step", run: badAhead},
		{name: "accepted_drafts", needs: plugin.VerifyDrafts, settings: settings{drafts: maxDrafts}, run: aheadOfDrafts,
			suspect: "accepted drafts that are not added to num_computed and num_output"},
		{name: "own_drafts", needs: plugin.PromptLookup, settings: settings{drafts: maxDrafts}, run: ownDrafts,
			suspect: "proposals that are not fed forward, or not cut to the most that the host allows"},
	}
	for i := range checks {
		c := &checks[i]
		c.name, c.since, c.once = "overlap/"+c.name, overlapRevision, true
	}
	return checks
}

// stopsAtThird picks 30, 30 and then its stop token, on any model.
func stopsAtThird() plugin.Sampling {
	return plugin.Sampling{LogitBias: map[int32]float32{30: 200, 31: 140}, FrequencyPenalty: 40, StopTokens: []int32{31}}
}

func againstInTurn(d *driver) {
	start := func() []*request {
		requests := append(d.workload(), d.add(d.text(0, 3), dice(1)))
		for _, r := range requests {
			r.grammar = nil
		}
		d.generate(1, requests...)
		return requests
	}
	inTurn := start()
	d.generate(rolls-1, inTurn...)
	d.finish(inTurn...)
	overlapped := start()
	var shares []share
	for _, r := range overlapped {
		shares = append(shares, r.rest())
	}
	d.overlap(rolls-2, 0, shares...)
	d.sameRolls("with overlap", overlapped[len(overlapped)-1], inTurn[len(inTurn)-1])
	if d.description.Has(plugin.BatchInvariant) {
		d.identical("in turn", inTurn, "with overlap", overlapped)
	}
}

// abortInFlight gives a request's id and blocks to another, in the step behind its last.
func abortInFlight(d *driver) {
	sampling := favouring()
	sampling.StopTokens = []int32{30}
	aborted, other := d.add(d.text(0, 5), sampling), d.add(d.text(1, 4), greedy())
	p := d.plan(aborted.rest(), other.rest())
	d.submit(p)

	sampling.StopTokens, sampling.Logprobs = nil, true
	heir, blocks := d.add(d.text(2, 3), sampling), aborted.blocks[0]
	d.finish(aborted)
	heir.id = aborted.id
	d.give(heir, blocks...)
	p = d.follow(p, heir.rest(), p.shares[1].ahead(0))
	d.receive(d.follow(p, p.shares[0].ahead(0), p.shares[1].ahead(0)))
}

func badAhead(d *driver) {
	r, unfinished := d.add(d.text(0, 3), greedy()), d.add(d.text(1, 5), greedy())
	last := []share{r.rest(), unfinished.chunk(4)}
	d.step(last...)
	d.refuse(d.plan(last[1].ahead(0)), "a request is ahead in the middle of its prompt")
	p := d.plan(last[0].ahead(0))
	p.Cached[0].NumComputed, p.Cached[0].NumOutput = r.computed+1, len(r.output())+1
	d.refuse(p, "a request is ahead of a step that never ran")
	d.overlap(1, 0, r.rest(), unfinished.rest())
}

// aheadOfDrafts follows steps that accept none of their drafts, some and all.
func aheadOfDrafts(d *driver) {
	plain, biased := d.solo(d.text(0, 5), greedy(), 1), d.solo(d.text(1, 4), penalised(), 1)
	for right := range maxDrafts + 1 {
		d.overlap(1, right%2, plain.rest(d.guess(plain, right)...), biased.rest(d.guess(biased, maxDrafts-right)...))
	}
	d.generate(1, plain, biased)
}

// ownDrafts has a request repeat one token, so that every proposal is right, beside one that
// tosses a coin, so that some are.
func ownDrafts(d *driver) {
	const steps = 4
	repeats, coin := greedy(), dice(1)
	repeats.AllowedTokens, coin.AllowedTokens, coin.Logprobs = []int32{1}, []int32{1, 2}, true
	for _, most := range []int{maxDrafts, 1} {
		r := d.add(slices.Repeat([]int32{1}, 24), repeats)
		d.overlap(steps, most, r.rest(), d.add(slices.Repeat([]int32{1, 2, 2}, 8), coin).rest())
		d.require(len(r.output()) > 1+steps, "no draft was accepted in %d steps, although the request repeats itself", steps)
	}
}

// overlapOnCache is the check of overlap for another kind of cache.
func overlapOnCache(suspect string) check {
	return check{name: "overlap", since: overlapRevision, suspect: suspect, run: func(d *driver) {
		d.overlap(shortWindow+2, 0, d.add(d.text(0, max(d.config.BlockSize-2, 1)), greedy()).rest(), d.add(d.text(1, 3), greedy()).rest())
		if d.config.NumSpeculativeTokens > 0 {
			aheadOfDrafts(d)
		}
		if d.config.NumSpeculativeTokens > 0 && d.description.Has(plugin.PromptLookup) {
			ownDrafts(d)
		}
	}}
}

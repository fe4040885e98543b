package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// drafterChecks make the target its own drafter, which must then always be right. Only
// penalties are exempt, since a drafter may go without them.
func drafterChecks() []check {
	checks := []check{
		{name: "greedy", suspect: "a drafter that lacks the request's newest token, or its LogitBias", run: func(d *driver) {
			d.draftFor(4, d.add(d.text(0, 5), greedy()), d.add(d.text(1, max(d.config.BlockSize-3, 1)), favouring()))
		}},
		{name: "seeded", suspect: "a drafter that does not use the target's random number for each position", run: func(d *driver) {
			want, r := d.solo(d.text(0, 3), dice(1), rolls), d.add(d.text(0, 3), dice(1))
			d.draftFor(3, r)
			d.require(len(r.output()) == 1+3*(1+maxDrafts), "the target is its own drafter, but three steps with %d drafts gave only %v", maxDrafts, r.output()[1:])
			d.sameRolls("with a drafter", r, want)
		}},
		{name: "resume", suspect: "a drafter's keys that are stale after a rejection or a preemption, or were never computed for a shared prefix", run: drafterResumes},
		{name: "blocks", suspect: "a drafter that runs past the blocks that it was given", run: drafterAtBlockEnd},
		{name: "overlap", since: overlapRevision, suspect: "proposals that are not fed forward", run: func(d *driver) {
			r := d.add(d.text(0, 3), dice(1))
			d.overlap(3, maxDrafts, r.rest(), d.add(d.text(1, 5), penalised()).rest())
			d.require(len(r.output()) == 1+3*(1+maxDrafts), "the target is its own drafter, but three steps with %d drafts gave only %v", maxDrafts, r.output()[1:])
		}},
	}
	for i := range checks {
		c := &checks[i]
		c.name, c.since, c.once = "drafter/"+c.name, max(c.since, groupsRevision), true
		c.needs, c.settings = plugin.Drafts(plugin.DraftModel), settings{drafts: maxDrafts, drafter: true}
	}
	return checks
}

// draftFor runs a step, and n more that verify the drafter's proposals. Each must be a full set of picks.
func (d *driver) draftFor(n int, requests ...*request) {
	for range n + 1 {
		var shares []share
		for _, r := range requests {
			shares = append(shares, r.rest(r.proposed...))
		}
		d.step(shares...)
		for _, r := range requests {
			d.require(len(r.proposed) == maxDrafts, "request %d has the drafts %v, but its blocks hold %d, and their number is fixed", r.id, r.proposed, maxDrafts)
			d.judgeProposals(r)
		}
	}
}

// judgeProposals holds a request's drafts to the reference, as if the target had picked them.
func (d *driver) judgeProposals(r *request) {
	drafted := *r
	drafted.tokens = slices.Clone(r.tokens)
	for _, token := range r.proposed {
		objection := verdict{driver: d, share: share{request: &drafted}}.objection(token)
		d.require(objection == "", "the target is its own drafter, which proposes token %d at position %d of request %d, but %s", token, len(drafted.tokens), r.id, objection)
		drafted.tokens = append(drafted.tokens, token)
	}
}

func drafterResumes(d *driver) {
	size := d.config.BlockSize
	owner, heir := d.add(d.text(0, size+2), greedy()), d.add(slices.Concat(d.text(0, size), d.text(1, 3)), greedy())
	// The prefix is shared before its owner has had a token.
	d.step(owner.chunk(size))
	d.hit(heir, owner, 1)
	d.draftFor(0, heir)
	d.draftFor(0, owner)
	owner.proposed = d.guess(owner, 1)
	d.draftFor(1, owner, heir)
	d.preempt(owner)
	owner.proposed = nil
	d.draftFor(1, owner, heir)
}

// drafterAtBlockEnd leaves a request no spare block, while it nears the end of its last.
func drafterAtBlockEnd(d *driver) {
	size := d.config.BlockSize
	r, neighbour := d.add(d.text(0, max(size-maxDrafts, 1)), greedy()), d.add(d.text(1, 3), greedy())
	r.lookahead = 0
	for range maxDrafts + 2 {
		d.step(r.rest(), neighbour.rest())
		room := len(r.blocks[1])*size - r.computed
		d.require(len(r.proposed) <= room, "request %d has the drafts %v, but its blocks have room for %d", r.id, r.proposed, room)
		d.judgeProposals(r)
		d.judgeProposals(neighbour)
	}
}

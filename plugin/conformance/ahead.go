package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// guessed is what the host gives a request that is ahead, before it knows the request's work.
type guessed struct {
	maxDrafts int
	// states holds, by cache group, the blocks that are listed for a state.
	states map[int][]int32
}

// ahead schedules the request of a share in flight again, with room for so many drafts.
func (s share) ahead(maxDrafts int) share {
	work := plugin.Work{NumComputed: s.NumComputed + s.NumScheduled - len(s.Drafts), NumScheduled: 1}
	return share{request: s.request, Work: work, yields: true, guessed: &guessed{maxDrafts, map[int][]int32{}}}
}

// assignStatesAhead returns the blocks that the step in flight writes, and more if the drafts need them.
func (d *driver) assignStatesAhead(p *pool, written []int32, maxDrafts int) []int32 {
	blocks := p.hold(slices.Clone(written)...)
	for len(blocks) <= maxDrafts {
		blocks = append(blocks, d.take(p))
	}
	return blocks
}

// resolve does to a step's shares what the plugin must do to those that are ahead, once the
// step before has been judged.
func (d *driver) resolve(p *plan) {
	for i := range p.shares {
		s := &p.shares[i]
		if s.guessed == nil {
			continue
		}
		accepted := len(s.tokens) - 1 - s.NumComputed
		s.Drafts = s.proposed[:min(len(s.proposed), s.guessed.maxDrafts)]
		s.NumComputed, s.NumScheduled = s.NumComputed+accepted, 1+len(s.Drafts)
		s.computed = s.NumComputed + s.NumScheduled
		for g, blocks := range s.guessed.states {
			blocks[0], blocks[accepted] = blocks[accepted], blocks[0]
			used := d.pools[g].hold(slices.Concat(blocks[:1], blocks[:s.NumScheduled])...)
			d.pools[g].release(slices.Concat(s.blocks[g], blocks)...)
			s.blocks[g] = used
		}
	}
	p.shares = slices.DeleteFunc(p.shares, func(s share) bool { return s.guessed != nil && s.ended })
}

// follow submits a step behind one in flight, and then judges that one. It returns the new step.
func (d *driver) follow(last *plan, shares ...share) *plan {
	p := d.plan(shares...)
	d.submit(p)
	d.receive(last)
	d.resolve(p)
	return p
}

// overlap runs the shares, and n more steps in which their requests are ahead. If the worker's
// limits may not allow them all in a step, some go first.
func (d *driver) overlap(n, maxDrafts int, shares ...share) {
	longest := slices.Clone(shares)
	for i := range longest {
		longest[i].NumComputed += n*(1+maxDrafts) + longest[i].lookahead
	}
	fit := d.fit(longest)
	p := d.plan(slices.Clone(shares[:fit])...)
	d.submit(p)
	for range n {
		var next []share
		for _, s := range p.shares {
			next = append(next, s.ahead(maxDrafts))
		}
		p = d.follow(p, next...)
	}
	d.receive(p)
	if fit < len(shares) {
		d.overlap(n, maxDrafts, shares[fit:]...)
	}
}

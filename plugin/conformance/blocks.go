package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// pool is the host's account of one cache group's blocks.
type pool struct {
	plugin.CacheGroup
	// holders counts each block's uses. The search for a free one starts at next.
	holders []int
	next    int32
}

// newPools gives each group another size and another first block, so that one group's
// ids do not serve for the next.
func newPools(groups []plugin.CacheGroup, blocks int) []*pool {
	pools := make([]*pool, len(groups))
	for i, g := range groups {
		pools[i] = &pool{CacheGroup: g, holders: make([]int, blocks+i), next: int32(i * blocks / len(groups))}
	}
	return pools
}

func (p *pool) hold(blocks ...int32) []int32 {
	for _, block := range blocks {
		if block != plugin.NoBlock {
			p.holders[block]++
		}
	}
	return blocks
}

// release frees blocks. A window's or a state's is the next to be taken, so that a
// worker that still counts on it finds it overwritten.
func (p *pool) release(blocks ...int32) {
	for _, block := range blocks {
		if block == plugin.NoBlock {
			continue
		}
		if p.holders[block]--; p.holders[block] == 0 && p.Kind != plugin.FullAttention {
			p.next = block
		}
	}
}

// take returns a free block. The search goes round the pool, so that a block seldom
// holds the right keys from an earlier use.
func (d *driver) take(p *pool) int32 {
	for range p.holders {
		block := p.next
		if p.next = (block + 1) % int32(len(p.holders)); p.holders[block] == 0 {
			return p.hold(block)[0]
		}
	}
	d.failf("the suite has used up its %d blocks", len(p.holders))
	return plugin.NoBlock
}

// group returns the index of the first cache group of a kind, or -1.
func (p *process) group(kind plugin.CacheKind) int {
	return slices.IndexFunc(p.pools, func(g *pool) bool { return g.Kind == kind })
}

// tables returns a request's blocks, with an entry for each group.
func (d *driver) tables(r *request) [][]int32 {
	if r.blocks == nil {
		r.blocks = make([][]int32, len(d.pools))
	}
	return r.blocks
}

// give appends the blocks to a request's, in a model with one cache group.
func (d *driver) give(r *request, blocks ...int32) {
	d.tables(r)[0] = append(d.tables(r)[0], d.pools[0].hold(blocks...)...)
}

// reserve gives a request blocks for the keys of its first n tokens.
func (d *driver) reserve(r *request, n int) {
	tables := d.tables(r)
	for g, p := range d.pools {
		for p.Kind != plugin.RecurrentState && len(tables[g]) < d.blocksFor(n) {
			tables[g] = append(tables[g], d.take(p))
		}
	}
}

// slide frees the blocks that lie wholly before the window of a share's first token.
func (d *driver) slide(s share) {
	for g, p := range d.pools {
		for i := 0; p.Kind == plugin.SlidingWindow && i < (s.NumComputed+1-p.Window)/p.BlockSize; i++ {
			p.release(s.blocks[g][i])
			s.blocks[g][i] = plugin.NoBlock
		}
	}
}

// assign finds the blocks for a share, and returns those that its step must list.
func (d *driver) assign(s share) [][]int32 {
	d.slide(s)
	end := s.NumComputed + s.NumScheduled
	if s.guessed != nil {
		end = s.computed + 1 + s.guessed.maxDrafts // Every draft in flight may be accepted.
	}
	d.reserve(s.request, end+s.lookahead)
	listed := make([][]int32, len(d.pools))
	for g, p := range d.pools {
		switch {
		case p.Kind != plugin.RecurrentState:
			listed[g] = slices.Clone(s.blocks[g][s.sent:])
		case s.guessed != nil:
			s.guessed.states[g] = d.assignStatesAhead(p, s.blocks[g][1:], s.guessed.maxDrafts)
			listed[g] = slices.Clone(s.guessed.states[g])
		default:
			s.blocks[g] = d.assignStates(p, s.blocks[g], s)
			listed[g] = slices.Clone(s.blocks[g])
		}
	}
	if len(slices.Concat(listed...)) == 0 {
		return nil
	}
	return listed
}

// assignStates returns the block to read and those to write. The first that is held
// has the request's state, and any others are from a step that was refused.
func (d *driver) assignStates(p *pool, held []int32, s share) []int32 {
	blocks := []int32{plugin.NoBlock}
	if len(held) > 0 {
		blocks[0] = held[0]
		p.release(held[1:]...)
	}
	if read := blocks[0]; read != plugin.NoBlock && p.holders[read] == 1 && !s.movesState {
		blocks = append(blocks, p.hold(read)...)
	}
	for len(blocks) < 2+len(s.Drafts) {
		blocks = append(blocks, d.take(p))
	}
	return blocks
}

// border names a state that was written at the end of a block.
type border struct{ group, position int }

// keepStates leaves a request the state after its last accepted draft. One at the end
// of a block is kept as a checkpoint too, so the next step must copy from it.
func (d *driver) keepStates(s share, accepted int) {
	for g, p := range d.pools {
		if p.Kind != plugin.RecurrentState {
			continue
		}
		blocks := s.blocks[g]
		if end := s.NumComputed + s.NumScheduled - len(s.Drafts); end%p.BlockSize == 0 {
			s.borders[border{g, end}] = p.hold(blocks[1])[0]
		}
		s.blocks[g] = p.hold(blocks[1+accepted])
		p.release(blocks...)
	}
}

// hit starts a request without blocks on the first n of another's, as a prefix cache
// does. If the model has a state, one of the owner's steps must have ended there.
func (d *driver) hit(r, owner *request, n int) {
	r.computed = n * d.config.BlockSize
	d.reserve(owner, r.computed)
	for g, p := range d.pools {
		if p.Kind != plugin.RecurrentState {
			d.tables(r)[g] = p.hold(slices.Clone(owner.blocks[g][:n])...)
			continue
		}
		state, ok := owner.borders[border{g, r.computed}]
		d.require(ok, "the suite has kept no state at position %d", r.computed)
		d.tables(r)[g] = p.hold(state)
	}
}

// preempt takes a request's blocks away, and returns those of the first group.
func (d *driver) preempt(r *request) []int32 {
	tables := d.tables(r)
	for at, state := range r.borders {
		d.pools[at.group].holders[state]--
	}
	for g, blocks := range tables {
		d.pools[g].release(blocks...)
	}
	clear(r.borders)
	r.blocks, r.sent, r.computed, r.resumed = nil, 0, 0, r.known
	if len(tables) == 0 {
		return nil
	}
	return tables[0]
}

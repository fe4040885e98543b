// Package kvcache hands out the ids of KV blocks, and lets sequences share the
// blocks of a common prefix. The blocks' memory is the plugin's.
package kvcache

import "math"

// Config sizes a [Pool].
type Config struct {
	NumBlocks, BlockSize int
	// PrefixCaching keeps full blocks for later sequences with the same prefix.
	PrefixCaching bool
	// MaxRefs bounds the total length of all tables, so that a shared block
	// counts once per sequence. Zero means no bound.
	MaxRefs int
}

// Pool owns every block. It is not safe for concurrent use.
//
// A block is in exactly one of four places: in tables (refs > 0), in scratch,
// among the evictable, or beyond len(blocks), never used. Allocation tries the
// last three in the order scratch, never used, evictable: a device that commits
// memory as it is touched then grows only to hold what can still be read.
type Pool struct {
	cfg       Config
	blocks    []block
	scratch   []int32 // free, with nothing worth keeping
	evictable lru     // free, but still serving prefix hits
	byHash    map[hash]int32
	inUse     int // blocks with refs > 0
	refs      int // their refs, summed
}

type block struct {
	refs       int
	cached     bool // byHash[hash] is this block
	hash       hash
	prev, next int32 // neighbours among the evictable
}

// NewPool returns a pool whose blocks are all free.
func NewPool(cfg Config) *Pool {
	if cfg.MaxRefs == 0 {
		cfg.MaxRefs = math.MaxInt
	}
	return &Pool{cfg: cfg, evictable: lru{none, none}, byHash: map[hash]int32{}}
}

// InUse returns the number of blocks that tables hold.
func (p *Pool) InUse() int { return p.inUse }

// Shortfall returns the blocks that t lacks to hold numTokens.
func (p *Pool) Shortfall(t *Table, numTokens int) int {
	return max(0, (numTokens+p.cfg.BlockSize-1)/p.cfg.BlockSize-len(t.blocks))
}

// Admit fills the empty table t with blocks for all of tokens, if that leaves
// reserve blocks free. The leading blocks come from the prefix cache, as far as
// it has them and for maxHit tokens at most; hit counts their tokens.
func (p *Pool) Admit(t *Table, tokens []int32, maxHit, reserve int) (hit int, ok bool) {
	need := p.Shortfall(t, len(tokens))
	numHits, shared := p.match(t, tokens[:maxHit])
	if !p.fits(need-shared+reserve, need+reserve) {
		return 0, false
	}
	for _, h := range t.hashes[:numHits] {
		p.acquire(t, p.byHash[h])
	}
	t.published = numHits
	for range need - numHits {
		p.acquire(t, p.takeFree())
	}
	return numHits * p.cfg.BlockSize, true
}

// Grow extends t to hold numTokens, or reports false and changes nothing.
func (p *Pool) Grow(t *Table, numTokens int) bool {
	need := p.Shortfall(t, numTokens)
	if !p.fits(need, need) {
		return false
	}
	for range need {
		p.acquire(t, p.takeFree())
	}
	return true
}

// Publish offers the blocks of t that tokens fill to the prefix cache. Their KV
// must be written no later than in the step of the next Admit.
func (p *Pool) Publish(t *Table, tokens []int32) {
	if !p.cfg.PrefixCaching {
		return
	}
	for ; t.published < len(tokens)/p.cfg.BlockSize; t.published++ {
		h, id := t.hash(t.published, tokens, p.cfg.BlockSize), t.blocks[t.published]
		if _, taken := p.byHash[h]; !taken {
			p.byHash[h] = id
			p.blocks[id].cached, p.blocks[id].hash = true, h
		}
	}
}

// Release empties t. Its last blocks will be evicted first, since a block is
// of no use without those before it.
func (p *Pool) Release(t *Table) {
	for i := len(t.blocks) - 1; i >= 0; i-- {
		id := t.blocks[i]
		b := &p.blocks[id]
		b.refs--
		p.refs--
		if b.refs > 0 {
			continue
		}
		p.inUse--
		if b.cached {
			p.evictable.push(p.blocks, id)
		} else {
			p.scratch = append(p.scratch, id)
		}
	}
	t.blocks, t.published = nil, 0
}

// Forget empties the prefix cache, as when the blocks' contents are lost. Every
// table must have been released.
func (p *Pool) Forget() { *p = *NewPool(p.cfg) }

// match counts the leading blocks of tokens that are cached, and how many of
// those are in a table already.
func (p *Pool) match(t *Table, tokens []int32) (hits, shared int) {
	for p.cfg.PrefixCaching && hits < len(tokens)/p.cfg.BlockSize {
		id, ok := p.byHash[t.hash(hits, tokens, p.cfg.BlockSize)]
		if !ok {
			break
		}
		hits++
		if p.blocks[id].refs > 0 {
			shared++
		}
	}
	return hits, shared
}

func (p *Pool) fits(blocks, refs int) bool {
	return blocks <= p.cfg.NumBlocks-p.inUse && refs <= p.cfg.MaxRefs-p.refs
}

func (p *Pool) acquire(t *Table, id int32) {
	b := &p.blocks[id]
	if b.refs == 0 {
		p.inUse++
		if b.cached {
			p.evictable.remove(p.blocks, id)
		}
	}
	b.refs++
	p.refs++
	t.blocks = append(t.blocks, id)
}

// takeFree returns a block that is in no table and not cached. One must exist.
func (p *Pool) takeFree() int32 {
	if last := len(p.scratch) - 1; last >= 0 {
		id := p.scratch[last]
		p.scratch = p.scratch[:last]
		return id
	}
	if len(p.blocks) < p.cfg.NumBlocks {
		p.blocks = append(p.blocks, block{})
		return int32(len(p.blocks) - 1)
	}
	id := p.evictable.oldest
	p.evictable.remove(p.blocks, id)
	delete(p.byHash, p.blocks[id].hash)
	p.blocks[id].cached = false
	return id
}

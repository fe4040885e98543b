package kvcache

import (
	"cmp"
	"math"
)

// pool owns the blocks of one group.
//
// A block is in exactly one of four places: in tables (refs > 0), in scratch,
// among the evictable, or beyond len(blocks), never used. Allocation tries the
// last three in the order scratch, never used, evictable: a device that commits
// memory as it is touched then grows only to hold what can still be read.
type pool struct {
	Group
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

func newPool(g Group) *pool {
	g.MaxRefs = cmp.Or(g.MaxRefs, math.MaxInt)
	return &pool{Group: g, evictable: lru{none, none}, byHash: map[hash]int32{}}
}

// free returns how many more blocks tables can take.
func (p *pool) free() int { return min(p.NumBlocks-p.inUse, p.MaxRefs-p.refs) }

func (p *pool) has(h hash) bool {
	_, ok := p.byHash[h]
	return ok
}

// take returns a block that was in no table, and is not cached. One must be free.
func (p *pool) take() int32 {
	if len(p.scratch) == 0 {
		if len(p.blocks) < p.NumBlocks {
			p.scratch = append(p.scratch, int32(len(p.blocks)))
			p.blocks = append(p.blocks, block{})
		} else {
			p.uncache(p.evictable.oldest)
		}
	}
	last := len(p.scratch) - 1
	id := p.scratch[last]
	p.scratch = p.scratch[:last]
	return p.acquire(id)
}

// share returns the cached block with a hash, for one more table.
func (p *pool) share(h hash) int32 { return p.acquire(p.byHash[h]) }

func (p *pool) acquire(id int32) int32 {
	b := &p.blocks[id]
	if b.refs == 0 {
		p.inUse++
		if b.cached {
			p.evictable.remove(p.blocks, id)
		}
	}
	b.refs++
	p.refs++
	return id
}

// put undoes a take or a share.
func (p *pool) put(id int32) {
	b := &p.blocks[id]
	b.refs--
	p.refs--
	if b.refs > 0 {
		return
	}
	p.inUse--
	if b.cached {
		p.evictable.push(p.blocks, id)
	} else {
		p.scratch = append(p.scratch, id)
	}
}

// demote makes a block the next to be evicted, if it is among the evictable.
func (p *pool) demote(id int32) {
	if b := p.blocks[id]; b.cached && b.refs == 0 {
		p.evictable.remove(p.blocks, id)
		p.evictable.pushOldest(p.blocks, id)
	}
}

// cache offers a block that is in a table to the prefix cache. It replaces a copy
// that is in none, which would be evicted sooner.
func (p *pool) cache(id int32, h hash) {
	if p.drop(h); !p.has(h) {
		p.byHash[h] = id
		p.blocks[id].cached, p.blocks[id].hash = true, h
	}
}

// drop evicts the block with a hash, if there is one and it is in no table.
func (p *pool) drop(h hash) {
	if id, ok := p.byHash[h]; ok && p.blocks[id].refs == 0 {
		p.uncache(id)
	}
}

// uncache takes a cached block out of the prefix cache.
func (p *pool) uncache(id int32) {
	b := &p.blocks[id]
	delete(p.byHash, b.hash)
	if b.cached = false; b.refs == 0 {
		p.evictable.remove(p.blocks, id)
		p.scratch = append(p.scratch, id)
	}
}

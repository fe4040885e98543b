package kvcache

import "slices"

// full is the policy of full attention. A sequence takes the blocks for all its known
// tokens at once, and keeps them.
type full struct{ *pool }

func (g full) hit(prefix []hash) (n int) {
	for n < len(prefix) && g.has(prefix[n]) {
		n++
	}
	return n
}

func (g full) resume(h *holding, prefix []hash) {
	for _, hash := range prefix[len(h.blocks):] {
		h.blocks = append(h.blocks, g.share(hash))
	}
	h.published = len(prefix)
}

func (g full) shortfall(h *holding, length int) int {
	return max(0, (length+g.BlockSize-1)/g.BlockSize-len(h.blocks))
}

func (g full) need(h *holding, w Work) int { return g.shortfall(h, w.Known+w.Drafts+w.Lookahead) }
func (g full) grow(h *holding, w Work)     { g.extend(h, g.need(h, w)) }

func (g full) extend(h *holding, n int) {
	for range n {
		h.blocks = append(h.blocks, g.take())
	}
}

// publish caches blocks before they are written, so that sequences that join later
// in the same step can share them.
func (g full) publish(h *holding, prefix []hash) []int32 {
	g.offer(h, prefix)
	unsent := h.blocks[h.sent:]
	h.sent = len(h.blocks)
	return unsent
}

func (g full) commit(h *holding, r result) { g.offer(h, r.prefix) }

func (g full) offer(h *holding, prefix []hash) {
	for ; h.published < len(prefix); h.published++ {
		g.cache(h.blocks[h.published], prefix[h.published])
	}
}

// release has the last blocks evicted first, since a block is of no use without
// those before it.
func (g full) release(h *holding) {
	for _, id := range slices.Backward(h.blocks[h.passed:]) {
		g.put(id)
	}
}

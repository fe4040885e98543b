package kvcache

import "slices"

// promptTail is the fewest tokens of a prompt that follow its checkpoint. A chat
// template renders the end of a prompt anew in the next turn, as when it strips the
// reasoning that the prompt opened.
const promptTail = 8

// marks are the borders of a sequence, in blocks, after which a later one is likely to
// resume. The groups that cannot keep everything keep what those need.
type marks struct {
	// hit is where the sequence itself resumed.
	hit int
	// junction is how much of it the full groups had: others have begun in the same
	// way, and more may.
	junction int
	// promptEnd is for the next turn of a chat.
	promptEnd int
}

// chooseStops returns the marks, in order, at which a sequence ends a chunk so that its
// state is checkpointed.
func (m *Manager) chooseStops(at marks) (stops []int) {
	if !m.stopping {
		return nil
	}
	if at.hit < at.junction && at.junction < at.promptEnd {
		stops = append(stops, at.junction)
	}
	if at.hit < at.promptEnd {
		stops = append(stops, at.promptEnd)
	}
	return stops
}

// awaits reports whether an admitted sequence is on its way to one of stops, within prefix.
func (m *Manager) awaits(prefix []hash, stops []int) bool {
	return slices.ContainsFunc(stops, func(stop int) bool { return stop <= len(prefix) && m.coming[prefix[stop-1]] > 0 })
}

func (m *Manager) setStops(t *Table, stops []int) {
	for _, stop := range t.stops {
		h := t.hashes[stop-1]
		if m.coming[h]--; m.coming[h] == 0 {
			delete(m.coming, h)
		}
	}
	for _, stop := range stops {
		m.coming[t.hashes[stop-1]]++
	}
	t.stops = stops
}

// ChunkEnd returns where t's next step ends, given that it could go on until end.
func (m *Manager) ChunkEnd(t *Table, end int) int {
	if len(t.stops) > 0 {
		return min(end, t.stops[0]*m.blockSize)
	}
	return end
}

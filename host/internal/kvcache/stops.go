package kvcache

import "slices"

// promptTail is the fewest tokens of a prompt that follow its checkpoint. A chat
// template renders the end of a prompt anew in the next turn, as when it strips the
// reasoning that the prompt opened.
const promptTail = 8

// chooseStops returns the borders after hit, in blocks and in order, at which a
// sequence ends a chunk so that its state is checkpointed. One is near the prompt's
// end, for the next turn of a chat. The other is the junction, up to which the
// attention groups had the prompt: others have begun in the same way, and more may.
func (m *Manager) chooseStops(t *Table, hit, junction int) (stops []int) {
	if !m.stopping {
		return nil
	}
	last := (t.PromptLen - promptTail) / m.blockSize
	if hit < junction && junction < last {
		stops = append(stops, junction)
	}
	if hit < last {
		stops = append(stops, last)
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

package nn

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
)

// heads says how stored attention heads are laid out on a rank.
type heads struct {
	place        device.Place
	size, padded int
	// plain is the layout of a head of values, and rotary that of queries and keys.
	plain, rotary []run
}

// newHeads pads each head with zeros. The device's RoPE pairs a whole head's halves,
// so a head of queries or keys is also reordered: each half has the rotated elements
// that belong there, then half of the others. The same order in both leaves q·k unchanged.
func (m *Model) newHeads(c Attention) heads {
	h := heads{place: m.layout.Place, size: c.HeadSize, padded: c.HeadSize}
	if pad := m.layout.PadHead; pad != nil {
		if h.padded = pad(h.size); h.padded < h.size || h.padded%2 != 0 {
			m.fail(fmt.Errorf("the platform pads heads of %d to %d, but that must be even and no smaller", h.size, h.padded))
			h.padded = h.size
		}
	}
	m.checkHeadsSplit(c)
	turned, rest, padding := c.RoPE.Size/2, (h.size-c.RoPE.Size)/2, (h.padded-h.size)/2
	h.plain = joinRuns(run{0, h.size}, run{zeros, 2 * padding})
	h.rotary = joinRuns(
		run{0, turned}, run{2 * turned, rest}, run{zeros, padding},
		run{turned, turned}, run{2*turned + rest, rest}, run{zeros, padding},
	)
	return h
}

func (m *Model) checkHeadsSplit(c Attention) {
	splits := func(ranks int) bool { return c.Heads%ranks == 0 && (c.KVHeads%ranks == 0 || ranks%c.KVHeads == 0) }
	if splits(m.layout.Place.Size) {
		return
	}
	var sizes []int
	for size := 1; size <= c.Heads; size++ {
		if splits(size) {
			sizes = append(sizes, size)
		}
	}
	if c.Heads%m.layout.Place.Size != 0 {
		m.failToSplit("it does not divide the model's %d attention heads; use one of %v", c.Heads, sizes)
	}
	m.failToSplit("it is neither a divisor nor a multiple of the model's %d KV heads; use one of %v", c.KVHeads, sizes)
}

// share selects the rank's share of n heads.
func (h heads) share(n int, layout []run) axis {
	first, count := share(h.place, n)
	return h.take(first, count, n, layout)
}

// take selects count of n heads.
func (h heads) take(first, count, n int, layout []run) axis {
	if len(layout) == 1 {
		return span(first*h.size, count*h.size, n*h.size)
	}
	return axis{total: n * h.size, start: first * h.size, stride: h.size, repeat: count, runs: layout}
}

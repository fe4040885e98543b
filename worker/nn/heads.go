package nn

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn/rope"
)

// heads selects a rank's heads from the rows or columns of a stored matrix.
type heads struct {
	place device.Place
	// n heads are stored, stride apart, and the first begins at offset.
	n, stride, offset int
	// layout lists what is taken of each head.
	layout []run
}

// heads returns n whole heads of a size, which the ranks share.
func (m *Model) heads(n, size int) heads {
	return heads{place: m.layout.Place, n: n, stride: size, layout: []run{{0, size}}}
}

// part selects size elements of each head, from offset on.
func (h heads) part(offset, size int) heads {
	h.offset, h.layout = offset, []run{{0, size}}
	return h
}

// replicated gives every rank all the heads.
func (h heads) replicated() heads {
	h.place = device.Place{Size: 1}
	return h
}

// padded adds zeros to each head, up to a size.
func (h heads) padded(size int) heads {
	h.layout = joinRuns(h.layout[0], run{zeros, size - h.layout[0].n})
	return h
}

// rotary pads each head of queries or keys to a size, and reorders it. The device's
// RoPE pairs a whole head's halves, so each half gets the rotated elements that belong
// there, and then half of the others. The same order in both leaves q·k unchanged.
func (h heads) rotary(e *rope.Embedding, size int) heads {
	turned, rest, padding := e.Size/2, (h.layout[0].n-e.Size)/2, (size-h.layout[0].n)/2
	var runs []run
	for half := range 2 {
		for pair := range turned {
			if e.Interleaved {
				runs = append(runs, run{2*pair + half, 1})
			} else {
				runs = append(runs, run{half*turned + pair, 1})
			}
		}
		runs = append(runs, run{e.Size + half*rest, rest}, run{zeros, padding})
	}
	h.layout = joinRuns(runs...)
	return h
}

// axis returns the rank's share.
func (h heads) axis() axis {
	first, count := share(h.place, h.n)
	if len(h.layout) == 1 && h.layout[0].n == h.stride {
		return span(first*h.stride, count*h.stride, h.n*h.stride)
	}
	return axis{total: h.n * h.stride, start: first*h.stride + h.offset, stride: h.stride, repeat: count, runs: h.layout}
}

// paddedHeadSize returns the size that the platform runs heads of a size in.
func (m *Model) paddedHeadSize(size int) int {
	if m.layout.PadHead == nil {
		return size
	}
	padded := m.layout.PadHead(size)
	if padded < size || padded%2 != 0 {
		m.fail(fmt.Errorf("the platform pads heads of %d to %d, but that must be even and no smaller", size, padded))
		return size
	}
	return padded
}

// checkHeadsSplit requires the ranks to divide the heads. They may outnumber the
// KV heads, of which several ranks then hold each.
func (m *Model) checkHeadsSplit(kind string, heads, kvHeads int) {
	splits := func(ranks int) bool { return heads%ranks == 0 && (kvHeads%ranks == 0 || ranks%kvHeads == 0) }
	if splits(m.layout.Place.Size) {
		return
	}
	var sizes []int
	for size := 1; size <= heads; size++ {
		if splits(size) {
			sizes = append(sizes, size)
		}
	}
	if heads%m.layout.Place.Size != 0 {
		m.failToSplit("it does not divide the model's %d %s heads; use one of %v", heads, kind, sizes)
	}
	m.failToSplit("it is neither a divisor nor a multiple of the model's %d KV heads; use one of %v", kvHeads, sizes)
}

package cpu

import (
	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
)

// pageSlots is the number of slots in a page.
const pageSlots = kernel.PanelCols

// cacheType returns the type of cached keys and values.
func (d *dev) cacheType() plugin.DType {
	if d.dtype == plugin.Float32 {
		return plugin.Float32
	}
	return plugin.Float16
}

// encode writes src in the cache's type. dst must have room for whole panels.
func (d *dev) encode(dst []byte, src []float32) {
	if d.cacheType() == plugin.Float32 {
		copy(arena.View[float32](dst), src)
	} else {
		d.kernels.ToFloat16(dst, src)
	}
}

// pageLayout is the shape of a page: one KV head's share of pageSlots
// neighbouring slots, as panels that the kernels multiply by.
//
// First comes a panel of keys, with a row per dimension and a column per slot.
// Then come the values: for each PanelCols dimensions, a panel with a row per
// slot. Pages follow the slots, not the host's blocks, so any block size fits
// without padding.
type pageLayout struct {
	dtype    plugin.DType
	headSize int
	// padded is the size of a value, rounded up to whole panels.
	padded int
	// rowBytes is the size of a row of a panel.
	rowBytes int
}

func newPageLayout(dtype plugin.DType, headSize, valueSize int) pageLayout {
	padded := wholePanels(valueSize)
	return pageLayout{dtype: dtype, headSize: headSize, padded: padded, rowBytes: kernel.PanelCols * dtype.Size()}
}

func (l *pageLayout) bytes() int { return (l.headSize + l.padded) * l.rowBytes }

// valuesAt returns the offset in a page of a slot's values from dimension dim,
// a multiple of PanelCols.
func (l *pageLayout) valuesAt(slot, dim int) int { return (l.headSize + dim + slot) * l.rowBytes }

// put writes a key and a padded value, both in the layout's type, to a slot of a page.
func (l *pageLayout) put(page []byte, slot int, key, value []byte) {
	l.copyKey(page, slot, key, 0, 1)
	l.putValue(page, slot, value)
}

func (l *pageLayout) putValue(page []byte, slot int, value []byte) {
	// A row of a panel is one chunk or two. A copy through a local array needs no call.
	const chunk = 2 * kernel.PanelCols
	size, rowBytes := l.padded*l.dtype.Size(), l.rowBytes
	for part := 0; part < rowBytes; part += chunk {
		dst, src := page[l.valuesAt(slot, 0)+part:], value[part:size]
		for at := 0; at < len(src); at += rowBytes {
			moved := [chunk]byte(src[at:])
			*(*[chunk]byte)(dst[at*pageSlots:]) = moved
		}
	}
}

// move copies a slot of one page to a slot of another.
func (l *pageLayout) move(dst []byte, to int, src []byte, from int) {
	l.copyKey(dst, to, src, from, pageSlots)
	for dim := 0; dim < l.padded; dim += kernel.PanelCols {
		copy(dst[l.valuesAt(to, dim):][:l.rowBytes], src[l.valuesAt(from, dim):])
	}
}

// copyKey sets a slot's key to every stride-th element of src from the first.
func (l *pageLayout) copyKey(page []byte, slot int, src []byte, first, stride int) {
	if l.dtype == plugin.Float32 {
		copyColumn(arena.View[uint32](page)[slot:], arena.View[uint32](src)[first:], l.headSize, stride)
	} else {
		copyColumn(arena.View[uint16](page)[slot:], arena.View[uint16](src)[first:], l.headSize, stride)
	}
}

func copyColumn[T any](dst, src []T, n, stride int) {
	for i := range n {
		dst[i*pageSlots] = src[i*stride]
	}
}

// kvCache is one layer's pages: those of slots 0 to 15 for each KV head, then of
// slots 16 to 31, and so on.
type kvCache struct {
	data               []byte
	kvHeads, pageBytes int
}

// offset returns where the page that holds a slot of a KV head starts.
func (c *kvCache) offset(slot, head int) int { return (slot/pageSlots*c.kvHeads + head) * c.pageBytes }

func (c *kvCache) page(slot, head int) []byte { return c.data[c.offset(slot, head):][:c.pageBytes] }

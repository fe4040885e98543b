package cpu

import (
	"cmp"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
)

// latentCache is one layer's cache. It has a row per slot, padded to whole panels. The
// kernels need keys and values in different orders, so pages would hold the latent twice.
type latentCache struct {
	// A row of latents ends with the rotated key. indexKeys is empty unless the layer is sparse.
	latents, indexKeys slotRows
}

// slotRows holds a row of size bytes for each slot.
type slotRows struct {
	data []byte
	size int
}

func (r slotRows) row(slot int) []byte { return r.data[slot*r.size:][:r.size] }

// emptyCache returns a cache without slots.
func (b *latentBackend) emptyCache() latentCache {
	size := b.layout.dtype.Size()
	return latentCache{slotRows{size: b.spec.HeadSize * size}, slotRows{size: wholePanels(b.shape.IndexSize) * size}}
}

func (b *latentBackend) Layout() attention.Layout {
	c := b.emptyCache()
	return attention.Layout{PageBytes: int64(b.spec.BlockSize * (c.latents.size + c.indexKeys.size))}
}

func (b *latentBackend) NewCache(numBlocks int) (attention.Cache, error) {
	c, slots := b.emptyCache(), numBlocks*b.spec.BlockSize
	var errs [2]error
	c.latents.data, errs[0] = b.dev.sparse.Bytes(slots * c.latents.size)
	c.indexKeys.data, errs[1] = b.dev.sparse.Bytes(slots * c.indexKeys.size)
	b.numBlocks = numBlocks
	return &c, cmp.Or(errs[:]...)
}

// storeLatentJob writes the step's rows to the cache.
type storeLatentJob latentBackend

func (j *storeLatentJob) Do(worker, task int) {
	step, row := j.plan.step, j.staging.Row(worker)
	for token := task * storeTokens; token < min((task+1)*storeTokens, step.NumActualTokens); token++ {
		slot := int(step.SlotMapping[token])
		if slot == attention.PaddingSlot {
			continue
		}
		copy(row, matrix(j.in.Latent).Row(token))
		copy(row[j.shape.Rank:], matrix(j.in.KRoPE).Row(token))
		j.dev.encode(j.cache.latents.row(slot), row)
		if j.in.IndexK.Rows > 0 {
			j.dev.encode(j.cache.indexKeys.row(slot), matrix(j.in.IndexK).Row(token))
		}
	}
}

// rowOffsets returns where a task's rows start, for a page of positions. Those past the
// task's end repeat its last.
func (b *latentBackend) rowOffsets(rows slotRows, t *task, first int) (offsets [pageSlots]int) {
	for i := range offsets {
		offsets[i] = b.slot(t, min(first+i, t.end()-1)) * rows.size
	}
	return offsets
}

// transposeRows makes a panel of keys from the rows that start at offsets.
func (b *latentBackend) transposeRows(panel []byte, rows slotRows, offsets *[pageSlots]int) {
	dtype := b.layout.dtype
	b.dev.kernels.Transpose(kernel.Panels{DType: dtype, K: rows.size / dtype.Size(), Data: panel}, rows.data, offsets)
}

// readSpan builds the pages of a span in the worker's memory. All of a task's heads and
// tokens share that cost.
func (b *latentBackend) readSpan(s *scratch, index, span int) kernel.Pages {
	t, rows, panelBytes := &b.plan.tasks[index], b.cache.latents, pageSlots*b.layout.rowBytes
	for i, position := 0, t.start(span); position < t.reach(span); i, position = i+1, position+pageSlots {
		offset := i * b.layout.bytes()
		s.rows = b.rowOffsets(rows, t, position)
		for slot, row := range s.rows[:min(pageSlots, t.end()-position)] {
			b.layout.putValue(s.gathered[offset:], slot, rows.data[row:])
		}
		b.transposeRows(s.gathered[offset:], rows, &s.rows)
		// The pages outgrow the L1 cache, so each is prefetched a little before it is read.
		s.offsets[i], s.ahead[0][i], s.ahead[1][i] = offset, offset+2*panelBytes, offset+panelBytes
	}
	return kernel.Pages{DType: b.layout.dtype, Data: s.gathered, Offsets: s.offsets[:]}
}

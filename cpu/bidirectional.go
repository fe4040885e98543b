package cpu

import (
	"errors"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// encoderSpan is the keys in a span of bidirectional attention. Their pages stay in the
	// L2 cache. Changing it changes the results' bits.
	encoderSpan = 512
	// encoderQueries is the most queries in a task, which share the cost of making pages.
	encoderQueries = 512
)

// bidirectional is a [device.Bidirectional], and the job that computes it. A task takes
// some queries of one head through their sequence's keys, a span at a time. It copies each
// span into pages of its own, so memory does not grow with the sequence.
type bidirectional struct {
	kernels kernel.Set
	spec    device.BidirectionalSpec
	layout  pageLayout
	// offsets lists a span's pages. keysAhead and valuesAhead are what to prefetch with each.
	offsets, keysAhead, valuesAhead [encoderSpan / pageSlots]int
	scratch                         []bidirectionalScratch

	// The arguments of the call in progress. There is a task for each head of each block.
	out, q, k, v kernel.Matrix
	blocks       []queryBlock
}

// queryBlock is rows top to bottom-1 of the sequence that has rows first to end-1.
type queryBlock struct{ top, bottom, first, end int }

// bidirectionalScratch is one worker's memory.
type bidirectionalScratch struct {
	pages []byte
	// total holds a task's partials so far. latest and scores hold one tile against one span.
	total, latest, scores kernel.Matrix
	// rows lists where the keys of a page start.
	rows [pageSlots]int
}

func (d *dev) NewBidirectional(spec device.BidirectionalSpec) (device.Bidirectional, error) {
	b := &bidirectional{
		kernels: d.kernels, spec: spec, layout: newPageLayout(plugin.Float32, spec.HeadSize, spec.HeadSize),
		scratch: make([]bidirectionalScratch, d.pool.Threads()), blocks: make([]queryBlock, 0, spec.MaxTokens),
	}
	size := b.layout.bytes()
	for i := range b.offsets {
		// The kernels read the keys of up to four pages side by side, and the values of one.
		b.offsets[i], b.keysAhead[i], b.valuesAhead[i] = i*size, (i+4)*size, (i+1)*size
	}
	for i := range b.scratch {
		var errs [4]error
		s := &b.scratch[i]
		s.pages, errs[0] = d.sparse.Bytes(len(b.offsets) * size)
		s.total, errs[1] = d.newPartials(encoderQueries, b.layout)
		s.latest, errs[2] = d.newPartials(kernel.TileRows, b.layout)
		s.scores, errs[3] = d.newMatrix(kernel.TileRows, rowStride(encoderSpan))
		if err := errors.Join(errs[:]...); err != nil {
			return nil, err
		}
	}
	return b, nil
}

func (d *dev) AttendBidirectional(out, q, k, v device.Tensor, a device.Bidirectional, ends []int32) {
	b := a.(*bidirectional)
	b.out, b.q, b.k, b.v, b.blocks = matrix(out), matrix(q), matrix(k), matrix(v), b.blocks[:0]
	most, first := min(encoderQueries, max(groupRows, q.Rows*b.spec.Heads/(tasksPerThread*d.pool.Threads()))), 0
	for _, end := range ends {
		end := int(end)
		for top := first; top < end; {
			rows := (end - top) / ceilDiv(end-top, most)
			b.blocks = append(b.blocks, queryBlock{top, top + rows, first, end})
			top += rows
		}
		first = end
	}
	d.pool.Run(b, len(b.blocks)*b.spec.Heads)
}

func (b *bidirectional) Do(worker, task int) {
	s, block, n := &b.scratch[worker], b.blocks[task/b.spec.Heads], b.layout.padded
	left := task % b.spec.Heads * b.spec.HeadSize
	head := func(m kernel.Matrix, from, to int) kernel.Matrix {
		return m.Slice(from, to).Columns(left, left+b.spec.HeadSize)
	}
	out, q := head(b.out, block.top, block.bottom), head(b.q, block.top, block.bottom)
	for from := block.first; from < block.end; from += encoderSpan {
		to := min(from+encoderSpan, block.end)
		b.fillPages(s, head(b.k, from, to), head(b.v, from, to))
		for top := 0; top < q.Rows; {
			rows := (q.Rows - top) / ceilDiv(q.Rows-top, kernel.TileRows)
			b.attendTile(s, q.Slice(top, top+rows), to-from)
			for i := range rows {
				partial, total := s.latest.Row(i), s.total.Row(top+i)
				if from > block.first {
					mergePartial(b.kernels, total, partial)
					partial = total
				} else if to < block.end {
					copy(total, partial)
				}
				if to == block.end {
					b.kernels.Scale(out.Row(top+i), partial[:out.Cols], 1/partial[n+sumAt])
				}
			}
			top += rows
		}
	}
}

// fillPages copies a span to the worker's pages, and scales the keys. The last key fills its page.
func (b *bidirectional) fillPages(s *bidirectionalScratch, k, v kernel.Matrix) {
	const width = kernel.PanelCols
	for top := 0; top < k.Rows; top += pageSlots {
		page := s.pages[b.offsets[top/pageSlots]:][:b.layout.bytes()]
		for i := range s.rows {
			s.rows[i] = 4 * min(top+i, k.Rows-1) * k.Stride
		}
		b.kernels.Transpose(kernel.Panels{DType: plugin.Float32, K: k.Cols, Data: page}, arena.View[byte](k.Data), &s.rows)
		keys, values := arena.View[float32](page)[:k.Cols*pageSlots], arena.View[float32](page)[k.Cols*pageSlots:]
		b.kernels.Scale(keys, keys, b.spec.Scale)
		for slot := range min(pageSlots, v.Rows-top) {
			value, at := v.Row(top+slot), slot*width
			for ; len(value) >= width; value, at = value[width:], at+pageSlots*width {
				moved := [width]float32(value) // A copy through a local array needs no call.
				*(*[width]float32)(values[at:]) = moved
			}
			if len(value) > 0 {
				copy(values[at:], value)
			}
		}
	}
}

// attendTile sets s.latest to the partials of a few queries over the first keys of the pages.
func (b *bidirectional) attendTile(s *bidirectionalScratch, q kernel.Matrix, keys int) {
	n, scores, latest := b.layout.padded, s.scores.Slice(0, q.Rows), s.latest.Slice(0, q.Rows)
	pages := kernel.Pages{DType: plugin.Float32, Data: s.pages, Offsets: b.offsets[:], Ahead: b.keysAhead[:]}
	b.kernels.Scores(scores.Columns(0, wholePanels(keys)), q, pages)
	clear(latest.Data)
	for i := range q.Rows {
		numbers := latest.Row(i)[n:]
		numbers[peakAt], numbers[sumAt] = b.kernels.Softmax(scores.Row(i)[:keys])
	}
	pages.Data, pages.Ahead = pages.Data[b.layout.valuesAt(0, 0):], b.valuesAhead[:]
	b.kernels.Values(latest.Columns(0, n), scores.Columns(0, keys), pages)
}

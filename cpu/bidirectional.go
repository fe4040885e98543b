package cpu

import (
	"errors"
	"math"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// encoderSpan is the keys in a span of bidirectional attention, whose scores stay in the
	// L1 cache. Changing it changes the results' bits.
	encoderSpan = 64
	// tileQueries go through a span together. A task has up to taskQueries, which stay in the L2 cache.
	tileQueries = kernel.QueryPanels * kernel.PanelCols
	taskQueries = 22 * tileQueries
)

// bidirectional is a [device.Bidirectional], and the job that computes it. A task takes some
// queries of one head through their sequence's keys and values, a span at a time, so its
// memory does not grow with the sequence.
type bidirectional struct {
	kernels kernel.Set
	spec    device.BidirectionalSpec
	scratch []bidirectionalScratch

	// The arguments of the call in progress. There is a task for each head of each block.
	out, q, k, v kernel.Matrix
	blocks       []queryBlock
}

// queryBlock is rows top to bottom-1 of the sequence that has rows first to end-1.
type queryBlock struct{ top, bottom, first, end int }

// bidirectionalScratch is one worker's memory.
type bidirectionalScratch struct {
	queries        kernel.Queries
	scores, values []float32
}

func (d *dev) NewBidirectional(spec device.BidirectionalSpec) (device.Bidirectional, error) {
	b := &bidirectional{
		kernels: d.kernels, spec: spec,
		scratch: make([]bidirectionalScratch, d.pool.Threads()), blocks: make([]queryBlock, 0, spec.MaxTokens),
	}
	for i := range b.scratch {
		a, s, q := &d.sparse, &b.scratch[i], &b.scratch[i].queries
		if err := errors.Join(
			arena.Grow(a, &q.Panels, taskQueries*spec.HeadSize), arena.Grow(a, &q.Sums, taskQueries*spec.HeadSize),
			arena.Grow(a, &q.Peaks, taskQueries), arena.Grow(a, &q.Totals, taskQueries),
			arena.Grow(a, &s.scores, tileQueries*(encoderSpan+1)), arena.Grow(a, &s.values, encoderSpan*spec.HeadSize),
		); err != nil {
			return nil, err
		}
	}
	return b, nil
}

func (d *dev) AttendBidirectional(out, q, k, v device.Tensor, a device.Bidirectional, ends []int32) {
	b := a.(*bidirectional)
	b.out, b.q, b.k, b.v, b.blocks = matrix(out), matrix(q), matrix(k), matrix(v), b.blocks[:0]
	most, first := min(taskQueries, ceilDiv(q.Rows*b.spec.Heads, tileQueries*tasksPerThread*d.pool.Threads())*tileQueries), 0
	for _, end := range ends {
		end := int(end)
		for top := first; top < end; {
			bottom := min(end, top+ceilDiv(end-top, ceilDiv(end-top, most)*tileQueries)*tileQueries)
			b.blocks = append(b.blocks, queryBlock{top, bottom, first, end})
			top = bottom
		}
		first = end
	}
	d.pool.Run(b, len(b.blocks)*b.spec.Heads)
}

func (b *bidirectional) Do(worker, task int) {
	s, block, size := &b.scratch[worker], b.blocks[task/b.spec.Heads], b.spec.HeadSize
	left, panels := task%b.spec.Heads*size, ceilDiv(block.bottom-block.top, kernel.PanelCols)
	head := func(m kernel.Matrix, from, to int) kernel.Matrix { return m.Slice(from, to).Columns(left, left+size) }
	b.begin(s.queries.Slice(0, panels, size), head(b.q, block.top, block.bottom))
	for from := block.first; from < block.end; from += encoderSpan {
		to := min(from+encoderSpan, block.end)
		span := kernel.Span{Keys: head(b.k, from, to), Values: dense(s.values, to-from, size), Last: to == block.end}
		// The values are read a few columns at a time, which is slow if their rows are far apart.
		for i, values := 0, head(b.v, from, to); i < values.Rows; i++ {
			copy(span.Values.Row(i), values.Row(i))
		}
		// The first tile prefetches the next span, or else the next head's first. The second
		// prefetches that head's queries, and this one's results.
		nextHead := (left + size) % b.k.Cols
		next := to*b.k.Stride + left
		if span.Last {
			next = block.first*b.k.Stride + nextHead
		}
		ahead := [][2][]float32{{b.k.Data[next:], b.v.Data[next:]}, {b.q.Data[from*b.q.Stride+nextHead:], b.out.Data[from*b.out.Stride+left:]}, {}}
		for tile, panel := 0, 0; panel < panels; tile++ {
			n := ceilDiv(panels-panel, ceilDiv(panels-panel, kernel.QueryPanels))
			span.Ahead = ahead[min(tile, len(ahead)-1)]
			b.kernels.Attend(s.queries.Slice(panel, panel+n, size), span, s.scores)
			panel += n
		}
	}
	for top := block.top; top < block.bottom; top += kernel.PanelCols {
		out, results := head(b.out, top, min(top+kernel.PanelCols, block.bottom)), dense(s.queries.Sums[(top-block.top)*size:], size, kernel.PanelCols)
		b.kernels.TransposeMatrix(out, results.Columns(0, out.Rows))
	}
}

// begin makes columns of the rows of q, and pads the last panel with zeros.
func (b *bidirectional) begin(queries kernel.Queries, q kernel.Matrix) {
	clear(queries.Panels[q.Rows/kernel.PanelCols*kernel.PanelCols*q.Cols:])
	for top := 0; top < q.Rows; top += kernel.PanelCols {
		b.kernels.TransposeMatrix(dense(queries.Panels[top*q.Cols:], q.Cols, kernel.PanelCols), q.Slice(top, min(top+kernel.PanelCols, q.Rows)))
	}
	b.kernels.Scale(queries.Panels, queries.Panels, b.spec.Scale)
	clear(queries.Sums)
	for i := range queries.Peaks {
		queries.Peaks[i], queries.Totals[i] = -math.MaxFloat32, 0
	}
}

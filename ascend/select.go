//go:build linux && cgo

package ascend

import (
	"cmp"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// numCandidates is how many of a row's likeliest tokens come back. It covers the
// usual values of top_k, 20 to 50, with room for ties.
const numCandidates = 64

// selector holds what [dev.Select] works in. Profiling sizes all but the rows.
type selector struct {
	best     mirror[int32]
	logSums  mirror[float32]
	values   mirror[uint16] // In the device's own type.
	indices  mirror[int64]
	inverses mirror[float32] // Of the temperatures.
	scaled   scratch

	tokens   []int32
	logits   []float32
	selected []device.Selection
}

var _ device.Selector = (*dev)(nil)

// Select copies back 8 bytes for a best token: its id, and the row's LogSum. CANN
// does not say what ArgMax or Topk make of NaN, but a sum cannot lose one.
func (d *dev) Select(logits device.Tensor, wants []device.Want) ([]device.Selection, error) {
	s, k := &d.selector, min(numCandidates, logits.Cols)
	var reduced int
	var best, likeliest bool
	for i, want := range wants {
		best, likeliest = best || want.Kind == device.WantBest, likeliest || want.Kind == device.WantLikeliest
		if want.Kind == device.WantBest || want.Kind == device.WantLikeliest {
			reduced = i + 1
		}
	}
	if reduced > 0 {
		if err := d.reduce(logits.Slice(0, reduced), wants, best, likeliest); err != nil {
			return nil, cmp.Or(d.Sync(), err)
		}
	}
	rows, err := d.readRows(logits, func(i int) bool { return wants[i].Kind == device.WantRow })
	if err != nil {
		return nil, err
	}

	s.selected = s.selected[:0]
	s.tokens, s.logits = slices.Grow(s.tokens[:0], reduced*k), slices.Grow(s.logits[:0], reduced*k)
	for i, want := range wants {
		var row device.Selection
		switch want.Kind {
		case device.WantBest:
			row = device.Selection{Tokens: s.best.host[i : i+1], LogSum: s.logSums.host[i]}
		case device.WantLikeliest:
			row = device.Selection{Tokens: s.tokens[i*k : (i+1)*k], Logits: s.logits[i*k : (i+1)*k], LogSum: s.logSums.host[i]}
			device.Decode(row.Logits, logits.DType, s.values.pinned[i*k*logits.DType.Size():])
			for j, token := range s.indices.host[i*k : (i+1)*k] {
				row.Tokens[j] = int32(token)
			}
		case device.WantRow:
			row.Logits, rows = rows[:logits.Cols], rows[logits.Cols:]
		}
		s.selected = append(s.selected, row)
	}
	return s.selected, nil
}

// reduce enqueues the reductions of every row, and the copies of their results.
func (d *dev) reduce(logits device.Tensor, wants []device.Want, best, likeliest bool) (err error) {
	s, rows := &d.selector, logits.Rows
	if err := cmp.Or(s.logSums.reserve(d, plugin.Float32, rows), s.best.reserve(d, plugin.Int32, rows)); err != nil {
		return err
	}
	if best {
		d.stream.ArgMax(vector(s.best.device.Slice(0, rows)), matrix(logits))
		s.best.fetch(rows)
	}
	summed := matrix(logits)
	if likeliest {
		if summed, err = d.scale(logits, wants); err != nil {
			return err
		}
		k := min(numCandidates, logits.Cols)
		if err := cmp.Or(s.values.reserve(d, logits.DType, rows*k), s.indices.reserve(d, plugin.Int64, rows*k)); err != nil {
			return err
		}
		d.stream.TopK(view(s.values.device, rows, k), view(s.indices.device, rows, k), matrix(logits))
		s.values.fetch(rows * k)
		s.indices.fetch(rows * k)
	}
	d.stream.LogSumExp(vector(s.logSums.device.Slice(0, rows)), summed)
	s.logSums.fetch(rows)
	return nil
}

// scale returns the logits divided by their temperatures, in float32.
func (d *dev) scale(logits device.Tensor, wants []device.Want) (cann.Tensor, error) {
	s := &d.selector
	b, err := s.scaled.reserve(&d.arena, logits.Len()*plugin.Float32.Size())
	if err := cmp.Or(err, s.inverses.reserve(d, plugin.Float32, logits.Rows)); err != nil {
		return cann.Tensor{}, err
	}
	for i, want := range wants[:logits.Rows] {
		s.inverses.host[i] = 1 / cmp.Or(want.Temperature, 1)
	}
	scaled := cann.NewTensor(b.Addr, cann.Float32, logits.Rows, logits.Cols)
	d.stream.Mul(scaled, matrix(logits), matrix(s.inverses.send(logits.Rows)))
	return scaled, nil
}

//go:build linux && cgo

package ascend

import (
	"cmp"
	"math"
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
	indices  mirror[int64]
	inverses mirror[float32] // Of the temperatures.
	scaled   scratch
	// sums shows a NaN or an overflow in the model's own logits. logSums holds LogSum, or
	// the highest adjusted logit if only best tokens are wanted.
	values, sums, logSums floats
	plainSum              tried

	tokens   []int32
	logits   []float32
	selected []device.Selection
}

// floats is a result of any floating-point type, on its way to the host.
type floats struct {
	mirror[float32]
	// last is the result of this call of Select, if it has rows.
	last device.Tensor
}

// compute has operator write the result, and enqueues its copy.
func (f *floats) compute(d *dev, dtype plugin.DType, rows, cols int, operator func(out device.Tensor)) {
	if d.stream.Fail(f.reserve(d, plugin.Float32, rows*cols)); d.stream.Err() == nil {
		f.last = device.Tensor{Storage: f.device.Storage, Rows: rows, Cols: cols, DType: dtype}
		operator(f.last)
		d.stream.Download(f.pinned[:f.last.Len()*dtype.Size()], address(f.last))
	}
}

// decode sets dst to a row of the result, if there is one.
func (f *floats) decode(dst []float32, row int) {
	if t := f.last; t.Rows > 0 {
		device.Decode(dst, t.DType, f.pinned[row*t.Cols*t.DType.Size():])
	}
}

// reductions says what the first rows of some logits are wanted for.
type reductions struct {
	rows                      int
	best, likeliest, adjusted bool
}

func reductionsFor(wants []device.Want) (r reductions) {
	for i, want := range wants {
		if best, likeliest := want.Kind == device.WantBest, want.Kind == device.WantLikeliest; best || likeliest {
			r = reductions{i + 1, r.best || best, r.likeliest || likeliest, r.adjusted || want.Adjustment != nil}
		}
	}
	return r
}

// Select copies back a sum with each best token. CANN does not say what ArgMax or Topk
// make of NaN, but a sum cannot lose one.
func (d *dev) Select(logits device.Tensor, wants []device.Want) ([]device.Selection, error) {
	s, k, r := &d.selector, min(numCandidates, logits.Cols), reductionsFor(wants)
	if r.rows > 0 {
		d.stream.Fail(d.reduce(logits.Slice(0, r.rows), wants[:r.rows], r))
	}
	rows, err := d.readRows(logits, func(i int) bool { return wants[i].Kind == device.WantRow })
	if err != nil {
		return nil, err
	}

	s.selected = s.selected[:0]
	s.tokens, s.logits = slices.Grow(s.tokens[:0], r.rows*k), slices.Grow(s.logits[:0], r.rows*k)
	for i, want := range wants {
		var row device.Selection
		switch want.Kind {
		case device.WantBest:
			row = device.Selection{Tokens: s.best.host[i : i+1], LogSum: s.logSum(i)}
		case device.WantLikeliest:
			row = device.Selection{Tokens: s.tokens[i*k : (i+1)*k], Logits: s.logits[i*k : (i+1)*k], LogSum: s.logSum(i)}
			s.values.decode(row.Logits, i)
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

// logSum returns a row's LogSum, or its sum if that is not finite.
func (s *selector) logSum(row int) float32 {
	var v [1]float32
	if s.sums.decode(v[:], row); math.Abs(float64(v[0])) <= math.MaxFloat32 {
		s.logSums.decode(v[:], row)
	}
	return v[0]
}

// reduce enqueues the reductions of every row, and the copies of their results.
func (d *dev) reduce(logits device.Tensor, wants []device.Want, r reductions) error {
	s, rows, k := &d.selector, logits.Rows, min(numCandidates, logits.Cols)
	s.sums.last.Rows, s.logSums.last.Rows = 0, 0
	if err := cmp.Or(s.best.reserve(d, plugin.Int32, rows), s.indices.reserve(d, plugin.Int64, rows*k), s.inverses.reserve(d, plugin.Float32, rows)); err != nil {
		return err
	}
	if r.adjusted || !r.likeliest {
		d.sum(logits)
	}
	if r.adjusted {
		logits = d.adjust(logits, wants)
	}
	if r.best {
		d.stream.ArgMax(vector(s.best.device.Slice(0, rows)), matrix(logits))
		s.best.fetch(rows)
	}
	if r.likeliest {
		s.values.compute(d, logits.DType, rows, k, func(out device.Tensor) {
			d.stream.TopK(matrix(out), view(s.indices.device, rows, k), matrix(logits))
		})
		s.indices.fetch(rows * k)
		s.logSums.compute(d, plugin.Float32, rows, 1, func(out device.Tensor) { d.stream.LogSumExp(vector(out), d.scale(logits, wants)) })
	} else if r.adjusted {
		s.logSums.compute(d, plugin.Float32, rows, 1, func(out device.Tensor) { d.stream.Max(vector(out), matrix(logits)) })
	}
	return nil
}

// sum adds up each row in a type that the total cannot overflow. That is one kernel in
// bfloat16. LogSumExp, which serves where a release refuses it, is about eight.
func (d *dev) sum(logits device.Tensor) {
	s, dtype := &d.selector, plugin.Float32
	if logits.DType == plugin.BFloat16 {
		dtype = logits.DType
	}
	if s.plainSum.accepts(d, func() { d.stream.Sum(vector(d.placeholder(dtype, logits.Rows, 1)), matrix(logits)) }) {
		s.sums.compute(d, dtype, logits.Rows, 1, func(out device.Tensor) { d.stream.Sum(vector(out), matrix(logits)) })
	} else {
		s.sums.compute(d, plugin.Float32, logits.Rows, 1, func(out device.Tensor) { d.stream.LogSumExp(vector(out), matrix(logits)) })
	}
}

// scale returns the logits divided by their temperatures, in float32.
func (d *dev) scale(logits device.Tensor, wants []device.Want) cann.Tensor {
	s := &d.selector
	for i, want := range wants {
		s.inverses.host[i] = 1 / cmp.Or(want.Temperature, 1)
	}
	scaled := matrix(d.borrow(&s.scaled, plugin.Float32, logits.Rows, logits.Cols))
	d.stream.Mul(scaled, matrix(logits), matrix(s.inverses.send(logits.Rows)))
	return scaled
}

package nn

import (
	"iter"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// axis selects rows or columns of a stored matrix. It is how a rank takes its
// share, and how heads are reordered and padded, all as the weights load.
type axis struct {
	// total is the stored size.
	total int
	// The selection is the runs, repeat times over: from start, and then stride
	// further on each time.
	start, stride, repeat int
	runs                  []run
}

// run is n consecutive rows or columns, or n of zeros.
type run struct{ from, n int }

// zeros is the from of a run of padding.
const zeros = -1

// joinRuns drops empty runs, and makes one of any that follow each other in the matrix.
func joinRuns(runs ...run) (joined []run) {
	for _, r := range runs {
		switch last := len(joined) - 1; {
		case r.n == 0:
		case last >= 0 && joined[last].from != zeros && joined[last].from+joined[last].n == r.from:
			joined[last].n += r.n
		default:
			joined = append(joined, r)
		}
	}
	return joined
}

func whole(n int) axis { return span(0, n, n) }

// span selects n of total, from start on. Any beyond the total are zeros.
func span(start, n, total int) axis {
	a := axis{total: total, start: start, repeat: 1, runs: []run{{0, min(n, total-start)}}}
	if start+n > total {
		a.runs = append(a.runs, run{zeros, start + n - total})
	}
	return a
}

// share returns a rank's share of n things. With fewer things than ranks,
// neighbours hold the same one.
func share(p device.Place, n int) (first, count int) {
	first = p.Rank * n / p.Size
	return first, max((p.Rank+1)*n/p.Size-first, 1)
}

// within returns the same selection from a larger matrix, in which this one starts at offset.
func (a axis) within(offset, total int) axis {
	a.start, a.total = a.start+offset, total
	return a
}

// size counts what is selected.
func (a axis) size() (n int) {
	for _, r := range a.runs {
		n += r.n * a.repeat
	}
	return n
}

// padding counts the zeros among it.
func (a axis) padding() (n int) {
	for _, r := range a.runs {
		if r.from == zeros {
			n += r.n * a.repeat
		}
	}
	return n
}

func (a axis) isContiguous() bool { return a.repeat == 1 && len(a.runs) == 1 }

func (a axis) isWhole() bool { return a.isContiguous() && a.size() == a.total }

// all yields the runs, counted from the start of the matrix.
func (a axis) all() iter.Seq[run] {
	return func(yield func(run) bool) {
		for i := range a.repeat {
			for _, r := range a.runs {
				if r.from != zeros {
					r.from += a.start + i*a.stride
				}
				if !yield(r) {
					return
				}
			}
		}
	}
}

// pick returns the selected entries of src, which have width elements each. It
// copies them only if they are not contiguous.
func pick[T any](src []T, a axis, width int) []T {
	if a.isContiguous() {
		return src[a.start*width:][:a.size()*width]
	}
	return appendPicked(make([]T, 0, a.size()*width), src, a, width)
}

func appendPicked[T any](dst, src []T, a axis, width int) []T {
	for r := range a.all() {
		if r.from == zeros {
			dst = append(dst, make([]T, r.n*width)...)
		} else {
			dst = append(dst, src[r.from*width:][:r.n*width]...)
		}
	}
	return dst
}

// cut selects from a matrix whose elements have size bytes.
func cut(data []byte, size int, rows, cols axis) []byte {
	data = pick(data, rows, cols.total*size)
	if cols.isWhole() {
		return data
	}
	out := make([]byte, 0, rows.size()*cols.size()*size)
	for row := range slices.Chunk(data, cols.total*size) {
		out = appendPicked(out, row, cols, size)
	}
	return out
}

// cutArray selects from an array. One without Data stays so.
func cutArray(a device.Array, rows, cols axis) device.Array {
	if a.Data == nil {
		return a
	}
	return device.Array{DType: a.DType, Rows: rows.size(), Cols: cols.size(), Data: cut(a.Data, a.DType.Size(), rows, cols)}
}

// cutPart selects from a linear layer, and keeps its bias.
func cutPart(p device.LinearPart, rows, cols axis) device.LinearPart {
	p.Weight, p.Bias = cutArray(p.Weight, rows, cols), cutArray(p.Bias, whole(1), rows)
	if p.Int8 != nil {
		w := *p.Int8
		w.Rows, w.Cols, w.Data, w.Scales = rows.size(), cols.size(), cut(w.Data, 1, rows, cols), pick(w.Scales, rows, 1)
		if w.Offsets != nil {
			w.Offsets = pick(w.Offsets, rows, 1)
		}
		p.Int8 = &w
	}
	if p.Quantized != nil {
		p.Quantized = cutQuantized(p.Quantized, rows, cols)
	}
	return p
}

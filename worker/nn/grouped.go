package nn

import (
	"cmp"
	"sync"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
	"github.com/belay-engine/belay/worker/internal/quant"
)

// leastGroup is the size below which groups are not worth their scales.
const leastGroup = 16

// sources lists the stored index of each selected row or column, or zeros.
func (a axis) sources() []int {
	all := make([]int, 0, a.size())
	for r := range a.all() {
		for i := range r.n {
			if r.from == zeros {
				all = append(all, zeros)
			} else {
				all = append(all, r.from+i)
			}
		}
	}
	return all
}

// cutGroups returns the largest groups of the selected columns that each lie within one
// of q's, as a selection from q's groups.
func cutGroups(q *device.QuantizedWeight, cols axis) (size int, groups axis) {
	if cols.isWhole() {
		return q.GroupSize, whole(q.Groups())
	}
	of := cols.sources()
	size = len(of)
	for i, col := range of {
		switch {
		case col != zeros:
			of[i] = col / q.GroupSize
		case i > 0 && !q.HasOffsets:
			// A code of zero is then a weight of zero in any group.
			of[i] = of[i-1]
		}
		if i > 0 && of[i] != of[i-1] {
			size = quant.GCD(size, i)
		}
	}
	var runs []run
	for i := 0; i < len(of); i += size {
		runs = append(runs, run{of[i], 1})
	}
	return size, axis{total: q.Groups(), repeat: 1, runs: runs}
}

// pickInto fills dst with the selected entries of src.
func pickInto[T any](dst, src []T, a axis) {
	for r := range a.all() {
		if r.from == zeros {
			clear(dst[:r.n])
		} else {
			copy(dst, src[r.from:][:r.n])
		}
		dst = dst[r.n:]
	}
}

// cutQuantized selects from q without reading it.
func cutQuantized(q *device.QuantizedWeight, rows, cols axis) *device.QuantizedWeight {
	type storedRow struct {
		codes           []int8
		scales, offsets []float32
	}
	scratch := sync.Pool{New: func() any {
		return &storedRow{make([]int8, q.Cols), make([]float32, q.Groups()), make([]float32, q.Groups())}
	}}
	size, groups := cutGroups(q, cols)
	sources := sync.OnceValue(rows.sources)
	own := &device.QuantizedWeight{Bits: q.Bits, GroupSize: size, HasOffsets: q.HasOffsets, Rows: rows.size(), Cols: cols.size()}
	own.ReadRow = func(row int, codes []int8, scales, offsets []float32) {
		switch row = sources()[row]; {
		case row == zeros:
			clear(codes[:own.Cols])
			clear(scales[:own.Groups()])
			if q.HasOffsets {
				clear(offsets[:own.Groups()])
			}
		case cols.isWhole():
			q.ReadRow(row, codes, scales, offsets)
		default:
			stored := scratch.Get().(*storedRow)
			defer scratch.Put(stored)
			q.ReadRow(row, stored.codes, stored.scales, stored.offsets)
			pickInto(codes, stored.codes, cols)
			pickInto(scales, stored.scales, groups)
			if q.HasOffsets {
				pickInto(offsets, stored.offsets, groups)
			}
		}
	}
	return own
}

// outline is the form and size of what a rank takes of a matrix.
type outline struct {
	// bits is zero for floats.
	bits, groupSize, rows, cols int
	hasOffsets, hasBias         bool
	// unfit says that the groups are too small to keep.
	unfit bool
}

func outlineOf(m quant.Matrix, rows, cols axis) outline {
	o := outline{rows: rows.size(), cols: cols.size(), hasBias: m.HasBias}
	if m.Grouped {
		q := m.Read().Quantized
		o.bits, o.hasOffsets = q.Bits, q.HasOffsets
		o.groupSize, _ = cutGroups(q, cols)
		o.unfit = o.groupSize < leastGroup
	}
	return o
}

// part returns what a device is asked about. It refers to nothing in the checkpoint.
func (o outline) part(name string, dtype plugin.DType) device.LinearPart {
	p := device.LinearPart{Name: name}
	if o.hasBias {
		p.Bias = device.NewArray(plugin.Float32, o.rows, make([]float32, o.rows))
	}
	if o.bits == 0 {
		p.Weight = device.Array{DType: dtype, Rows: o.rows, Cols: o.cols}
	} else {
		p.Quantized = &device.QuantizedWeight{Bits: o.bits, GroupSize: o.groupSize, HasOffsets: o.hasOffsets, Rows: o.rows, Cols: o.cols}
	}
	return p
}

// addTo counts the quantized weights, if there are any.
func (o outline) addTo(g *program.Grouped) {
	if o.bits == 0 {
		return
	}
	n, perGroup := int64(o.rows)*int64(o.cols), int64(2)
	if o.hasOffsets {
		perGroup = 4
	}
	g.Parameters += n
	g.Bits = min(cmp.Or(g.Bits, o.bits), o.bits)
	g.Bytes += n*int64(o.bits)/8 + n/int64(o.groupSize)*perGroup
}

// keeps counts a layer, and reports whether it has quantized weights that the device takes.
func (l *loader) keeps(g program.Grouped) bool {
	if g.Parameters == 0 {
		return false
	}
	l.counted.Grouped = append(l.counted.Grouped, g)
	return g.TakenBy(l.dev)
}

// widen turns the parts' quantized weights into floats, of the type that the model runs in.
func (l *loader) widen(parts []device.LinearPart) {
	for i := range parts {
		parts[i] = quant.Widen(parts[i], cmp.Or(l.limits.DType, plugin.BFloat16))
	}
}

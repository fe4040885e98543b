//go:build linux && cgo

package ascend

import (
	"math"
	"slices"
	"unsafe"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

var _ device.Adjuster = (*dev)(nil)

// editsPerPass bounds the scratch memory that edits take, at any context length.
const editsPerPass = 1 << 16

// adjuster holds what [dev.adjust] works in.
type adjuster struct {
	tried
	logits scratch

	// barred has a row for each byte of a mask, with a bool for each of its bits that is clear.
	barred         device.Tensor
	bytes, widened scratch
	words          []uint32

	// The lists have an entry for each edit of a pass, whose place counts from the first logit.
	places                         []int64
	biases, repetitions, penalties []float32
	// edits holds their copies, and what is computed from them.
	edits struct{ places, biases, repetitions, penalties, values, negative, products, quotients scratch }
}

// Adjusts tries every operator of an adjusted selection.
func (d *dev) Adjusts() bool {
	return d.adjuster.accepts(d, func() {
		const vocab = 48 // It ends within a word of the mask.
		wants := slices.Repeat([]device.Want{{Adjustment: &device.Adjustment{Allowed: make([]uint32, 2), Edits: make([]device.Edit, 1)}}}, 2)
		adjusted := d.adjust(d.placeholder(d.dtype, len(wants), vocab), wants)
		d.stream.Max(vector(d.placeholder(plugin.Float32, len(wants), 1)), matrix(adjusted))
	})
}

// adjust returns a copy of the logits in float32, with the wants' adjustments.
func (d *dev) adjust(logits device.Tensor, wants []device.Want) device.Tensor {
	a := &d.adjuster
	out := d.borrow(&a.logits, plugin.Float32, logits.Rows, logits.Cols)
	d.stream.Cast(matrix(out), matrix(logits))
	d.applyMasks(out, wants)
	for row, want := range wants {
		if want.Adjustment == nil {
			continue
		}
		for _, e := range want.Adjustment.Edits {
			a.places = append(a.places, int64(row*out.Cols)+int64(e.Token))
			a.biases, a.repetitions, a.penalties = append(a.biases, e.Bias), append(a.repetitions, e.Repetition), append(a.penalties, e.Penalty)
			if len(a.places) == editsPerPass {
				d.applyEdits(out)
			}
		}
	}
	if len(a.places) > 0 {
		d.applyEdits(out)
	}
	return out
}

// applyMasks sends a bit for each token of the rows from the first masked one to the last.
// The device looks up each byte's eight bools.
func (d *dev) applyMasks(logits device.Tensor, wants []device.Want) {
	masked := func(w device.Want) bool { return w.Adjustment != nil && len(w.Adjustment.Allowed) > 0 }
	a, first, end, words := &d.adjuster, slices.IndexFunc(wants, masked), len(wants), ceilDiv(logits.Cols, 32)
	if first < 0 {
		return
	}
	for !masked(wants[end-1]) {
		end--
	}
	a.words = a.words[:0]
	for _, want := range wants[first:end] {
		if masked(want) {
			a.words = append(a.words, want.Adjustment.Allowed...)
			continue
		}
		for range words {
			a.words = append(a.words, math.MaxUint32)
		}
	}
	n := 4 * len(a.words)
	bytes, widened := d.borrowBytes(&a.bytes, cann.Uint8, n, 1), d.borrow(&a.widened, plugin.Int32, n, 1)
	bools := d.borrow(&d.selector.scaled, plugin.Int64, n, 1) // It is free until the temperature is applied.
	postSlice(d, bytes.Addr(), a.words)
	d.stream.Cast(matrix(widened), bytes)
	d.Gather(bools, d.barredBits(), widened)
	d.stream.Bar(matrix(logits.Slice(first, end)), cann.NewTensor(address(bools), cann.Bool, end-first, logits.Cols).Strided(32*words))
}

func (d *dev) barredBits() device.Tensor {
	if a := &d.adjuster; a.barred.Rows == 0 {
		bools := make([]byte, 256*8)
		for i := range bools {
			bools[i] = ^byte(i/8) >> (i % 8) & 1
		}
		table, err := d.uploadBytes(plugin.Int64, 1, bools)
		if d.stream.Fail(err); err == nil {
			a.barred = table
		}
	}
	return d.adjuster.barred
}

// applyEdits gathers the listed logits, changes them, puts them back and empties the lists.
func (d *dev) applyEdits(logits device.Tensor) {
	a, s, n := &d.adjuster, &d.adjuster.edits, len(d.adjuster.places)
	if d.stream.Measuring() {
		n = min(editsPerPass, logits.Len()) // It stands for any later pass.
	}
	column := func(room *scratch, values []float32) cann.Tensor {
		t := d.borrow(room, plugin.Float32, n, 1)
		postSlice(d, address(t), values)
		return matrix(t)
	}
	all, places := matrix(logits.Reshape(1)), d.borrow(&s.places, plugin.Int64, n, 1)
	postSlice(d, address(places), a.places)
	values, products, quotients := column(&s.values, nil), column(&s.products, nil), column(&s.quotients, nil)
	repetitions, negative := column(&s.repetitions, a.repetitions), d.borrowBytes(&s.negative, cann.Bool, n, 1)

	d.stream.IndexSelect(values, all, vector(places))
	d.stream.AddTo(values, column(&s.biases, a.biases), 1)
	d.stream.Less(negative, values, 0)
	d.stream.Mul(products, values, repetitions)
	d.stream.Div(quotients, values, repetitions)
	d.stream.Where(values, negative, products, quotients)
	d.stream.AddTo(values, column(&s.penalties, a.penalties), -1)
	d.stream.Scatter(all, matrix(places), values)
	a.places, a.biases, a.repetitions, a.penalties = a.places[:0], a.biases[:0], a.repetitions[:0], a.penalties[:0]
}

// postSlice is [dev.post] for values that may change as soon as it returns.
func postSlice[T uint32 | int64 | float32](d *dev, dst cann.Addr, values []T) {
	bytes := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
	d.post(dst, len(bytes), func(piece []byte, from int) { copy(piece, bytes[from:]) })
}

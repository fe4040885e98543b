//go:build linux && cgo

package ascend

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

var _ device.LoRA = (*dev)(nil)

// CANN has no LoRA operator for bfloat16 or for an A3. So every token is multiplied by
// the A of every slot, the results of the slots that are not its own are set to zero, and
// the rest are multiplied by the stacked B. No shape or address depends on the adapters.

// loraState is what all the layers with slots share.
type loraState struct {
	// hidden has a byte for each token and slot, which is 0 only for the token's own.
	hidden cann.Buffer
	// chosen says of each slot whether the step has a token in it.
	chosen []bool
	// low holds x·Aᵀ.
	low scratch
}

// lowRank has a stack for each output tensor of its layer. A slot has Rank rows of the
// stack for each of that tensor's parts.
type lowRank struct {
	spec device.LowRankSpec
	// a holds the stacks of A, one below the other.
	a device.Tensor
	// b holds the stacks of Scale·Bᵀ. A part's rows are zero in the other parts' columns.
	b []device.Tensor
	// filled says of each slot whether it has any part.
	filled []bool
}

func (w *lowRank) partsPerStack() int { return len(w.spec.Outputs) / len(w.b) }

func (w *lowRank) rowsPerSlot() int { return w.partsPerStack() * w.spec.Rank }

func (d *dev) NewLowRank(spec device.LowRankSpec) (device.LowRank, error) {
	if err := d.reserveSlots(spec); err != nil {
		return nil, err
	}
	w, widths := &lowRank{spec: spec, filled: make([]bool, spec.Slots)}, spec.Outputs
	if !spec.Split {
		widths = []int{0}
		for _, n := range spec.Outputs {
			widths[0] += n
		}
	}
	rows := len(spec.Outputs) * spec.Slots * spec.Rank
	var err error
	if w.a, err = d.newZeros(rows, spec.Inputs); err != nil {
		return nil, err
	}
	for _, width := range widths {
		b, err := d.newZeros(rows/len(widths), width)
		if err != nil {
			return nil, err
		}
		w.b = append(w.b, b)
	}
	_, err = d.lora.low.reserve(&d.arena, spec.MaxTokens*rows*d.dtype.Size())
	return w, err
}

// reserveSlots makes the mask for the first layer, with every slot hidden.
func (d *dev) reserveSlots(spec device.LowRankSpec) (err error) {
	s, size := &d.lora, spec.MaxTokens*spec.Slots
	if s.chosen != nil {
		if len(s.chosen) != spec.Slots || s.hidden.Size != size {
			return fmt.Errorf("a layer has %d LoRA slots for %d tokens, but an earlier one has %d for %d",
				spec.Slots, spec.MaxTokens, len(s.chosen), s.hidden.Size/len(s.chosen))
		}
		return nil
	}
	if s.hidden, err = d.arena.alloc(size); err != nil {
		return err
	}
	s.chosen = make([]bool, spec.Slots)
	return d.lib.Upload(s.hidden.Addr, slices.Repeat([]byte{1}, size))
}

// SetLowRank refuses a weight that the device's type cannot hold, and then changes nothing.
// An infinity in B would reach every token, as the product of it and zero is NaN.
func (d *dev) SetLowRank(handle device.LowRank, slot int, parts []device.LowRankPart) error {
	w := handle.(*lowRank)
	if err := w.check(slot, parts); err != nil {
		return err
	}
	rows := w.rowsPerSlot()
	var targets []device.Tensor
	var contents [][]float32
	for i, stack := range w.b {
		first := i * w.partsPerStack()
		a, b := w.slotRows(parts[first:][:w.partsPerStack()], w.spec.Outputs[first:], stack.Cols)
		at := (i*w.spec.Slots + slot) * rows
		targets, contents = append(targets, w.a.Slice(at, at+rows), stack.Slice(slot*rows, (slot+1)*rows)), append(contents, a, b)
	}
	for _, values := range contents {
		largest := max(slices.Max(values), -slices.Min(values))
		if rounded := device.NewArray(d.dtype, 1, []float32{largest}).Float32s()[0]; rounded > math.MaxFloat32 || math.IsNaN(float64(rounded)) {
			return plugin.Refuse("the adapter has a weight of %g, with its scale, which %s cannot hold", largest, d.dtype)
		}
	}
	w.filled[slot] = slices.ContainsFunc(parts, func(p device.LowRankPart) bool { return p.A.Rows > 0 })
	var err error
	for i, t := range targets {
		err = cmp.Or(err, d.lib.Upload(address(t), device.NewArray(d.dtype, t.Cols, contents[i]).Data))
	}
	return err
}

// check keeps an adapter within its slot.
func (w *lowRank) check(slot int, parts []device.LowRankPart) error {
	s := w.spec
	if slot < 0 || slot >= s.Slots || len(parts) != len(s.Outputs) {
		return fmt.Errorf("an adapter of %d parts for slot %d does not fit a layer of %d parts and %d slots", len(parts), slot, len(s.Outputs), s.Slots)
	}
	for i, p := range parts {
		if rank := p.A.Rows; rank > 0 && (rank > s.Rank || p.A.Cols != s.Inputs || p.B.Rows != s.Outputs[i] || p.B.Cols != rank) {
			return fmt.Errorf("an adapter's A is %d×%d and its B %d×%d, but the layer has %d inputs, %d outputs and ranks up to %d",
				p.A.Rows, p.A.Cols, p.B.Rows, p.B.Cols, s.Inputs, s.Outputs[i], s.Rank)
		}
	}
	return nil
}

// slotRows returns a slot's rows of one stack of A and of B, which has cols columns.
func (w *lowRank) slotRows(parts []device.LowRankPart, outputs []int, cols int) (a, b []float32) {
	a, b = make([]float32, w.rowsPerSlot()*w.spec.Inputs), make([]float32, w.rowsPerSlot()*cols)
	firstCol := 0
	for i, p := range parts {
		if firstRow, rank := i*w.spec.Rank, p.A.Rows; rank > 0 {
			copy(a[firstRow*w.spec.Inputs:], p.A.Float32s())
			for at, v := range p.B.Float32s() {
				b[(firstRow+at%rank)*cols+firstCol+at/rank] = p.Scale * v
			}
		}
		firstCol += outputs[i]
	}
	return a, b
}

func (d *dev) ChooseSlots(slots []int32) {
	s, count := &d.lora, len(d.lora.chosen)
	if len(slots)*count > s.hidden.Size {
		d.stream.Fail(fmt.Errorf("LoRA slots were chosen for %d tokens, but the layers take %d", len(slots), s.hidden.Size/count))
		return
	}
	clear(s.chosen)
	d.post(s.hidden.Addr, len(slots)*count, func(piece []byte, from int) {
		for i := range piece {
			if token, slot := (from+i)/count, (from+i)%count; int(slots[token]) == slot {
				piece[i], s.chosen[slot] = 0, true
			} else {
				piece[i] = 1
			}
		}
	})
}

// AddLowRank takes two launches, and one for each output tensor. It fills the other
// slots' results with zeros, as multiplying them by zero would keep an overflow.
func (d *dev) AddLowRank(out []device.Tensor, x device.Tensor, handle device.LowRank) {
	w := handle.(*lowRank)
	if !d.needsLowRank(w) {
		return
	}
	stacks, slots, width := len(w.b), w.spec.Slots, w.b[0].Rows
	low := d.borrow(&d.lora.low, d.dtype, stacks*x.Rows, width)
	d.stream.BatchMatmul(view(low, stacks, x.Rows, width), view(x, 1, x.Rows, x.Cols), view(w.a, stacks, width, x.Cols), cann.Transpose{B: true})
	d.stream.MaskedFill(view(low, stacks, x.Rows, slots, width/slots), cann.NewTensor(d.lora.hidden.Addr, cann.Bool, 1, x.Rows, slots, 1), 0)
	for i, b := range w.b {
		d.stream.AddProduct(matrix(out[i]), matrix(low.Slice(i*x.Rows, (i+1)*x.Rows)), matrix(b))
	}
}

// needsLowRank reports whether a token's adapter changes the layer, or the step stands
// for later ones, whose adapters may.
func (d *dev) needsLowRank(w *lowRank) bool {
	for slot, chosen := range d.lora.chosen {
		if chosen && w.filled[slot] {
			return true
		}
	}
	return d.warming || d.stream.Capturing() || d.stream.Measuring()
}

package cpu

import (
	"cmp"
	"fmt"
	"math"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// updateAhead is how many bytes early an update is prefetched.
const updateAhead = 4096

// lowRank is a [device.LowRank].
type lowRank struct {
	spec device.LowRankSpec
	// updates holds each part's slots. They lie in memory in that order, and so read as one stream.
	updates [][]update
}

// update is a [device.LowRankPart] in the form of attention without the softmax: the rows
// of A are keys, and the columns of B are values. Both have a page for each 16 of them.
type update struct {
	// room is the memory for the largest rank.
	room []byte
	// rank is zero if the part is empty.
	rank  int
	a, b  kernel.Pages
	scale float32
}

func (d *dev) NewLowRank(spec device.LowRankSpec) (device.LowRank, error) {
	l := &lowRank{spec: spec}
	for _, outputs := range spec.Outputs {
		size := wholePanels(spec.Rank) * (spec.Inputs + wholePanels(outputs)) * d.cacheType().Size()
		data, err := d.allocateWeights(spec.Slots * size)
		if err = cmp.Or(err, d.lora.reserve(&d.sparse, spec, outputs)); err != nil {
			return nil, fmt.Errorf("%d LoRA slots of rank %d: %w", spec.Slots, spec.Rank, err)
		}
		d.lora.bytes += int64(len(data))
		slots := make([]update, spec.Slots)
		for i := range slots {
			slots[i].room = data[i*size:][:size]
		}
		l.updates = append(l.updates, slots)
	}
	return l, nil
}

func (d *dev) SetLowRank(w device.LowRank, slot int, parts []device.LowRankPart) error {
	l := w.(*lowRank)
	if err := l.check(slot, parts); err != nil {
		return err
	}
	for i, p := range parts {
		u := &l.updates[i][slot]
		if u.rank = p.A.Rows; u.rank > 0 {
			a, b := p.A.Float32s(), p.B.Float32s()
			u.scale = float32(float64(p.Scale) / d.normalize(a) / d.normalize(b))
			u.a = d.storePages(u.room, keyPages(a, u.rank, p.A.Cols), u.rank)
			u.b = d.storePages(u.room[len(u.a.Data):], valuePages(b, u.rank, p.B.Rows), u.rank)
		}
	}
	return nil
}

func (l *lowRank) check(slot int, parts []device.LowRankPart) error {
	spec := l.spec
	if slot < 0 || slot >= spec.Slots {
		return fmt.Errorf("LoRA slot %d is outside 0 to %d", slot, spec.Slots-1)
	}
	if len(parts) != len(spec.Outputs) {
		return fmt.Errorf("the adapter has %d parts, but the layer has %d", len(parts), len(spec.Outputs))
	}
	for i, p := range parts {
		if rank := p.A.Rows; rank > spec.Rank || p.B.Cols != rank || rank > 0 && (p.A.Cols != spec.Inputs || p.B.Rows != spec.Outputs[i]) {
			return fmt.Errorf("the adapter's A is %d×%d and its B is %d×%d, but the layer has %d inputs, %d outputs and a rank of at most %d",
				rank, p.A.Cols, p.B.Rows, p.B.Cols, spec.Inputs, spec.Outputs[i], spec.Rank)
		}
	}
	return nil
}

// normalize multiplies weights that will become float16 by the power of two that puts them at
// the top of its range, and returns that factor. All but the very smallest then keep 11 bits,
// so those that were bfloat16 or float16 stay exact.
func (d *dev) normalize(weights []float32) float64 {
	if d.cacheType() == plugin.Float32 {
		return 1
	}
	var largest uint32
	for _, v := range weights {
		largest = max(largest, math.Float32bits(v)&math.MaxInt32)
	}
	_, exponent := math.Frexp(float64(math.Float32frombits(largest)))
	factor := math.Ldexp(1, min(15-exponent, 127))
	d.kernels.Scale(weights, weights, float32(factor))
	return factor
}

// keyPages arranges A as a panel for each 16 of its rows.
func keyPages(a []float32, rank, inputs int) []float32 {
	pages := make([]float32, wholePanels(rank)*inputs)
	for r := range rank {
		copyColumn(pages[r/pageSlots*pageSlots*inputs+r%pageSlots:], a[r*inputs:], inputs, 1)
	}
	return pages
}

// valuePages arranges each 16 columns of B as a panel for each 16 outputs.
func valuePages(b []float32, rank, outputs int) []float32 {
	const width = kernel.PanelCols
	pages := make([]float32, wholePanels(rank)*wholePanels(outputs))
	for first := 0; first < rank; first += pageSlots {
		page := pages[first*wholePanels(outputs):]
		for i := range outputs {
			copyColumn(page[i/width*width*pageSlots+i%width:], b[i*rank+first:], min(pageSlots, rank-first), 1)
		}
	}
	return pages
}

// storePages writes the pages for that rank to the start of room.
func (d *dev) storePages(room []byte, values []float32, rank int) kernel.Pages {
	pages := kernel.Pages{DType: d.cacheType(), Data: room[:len(values)*d.cacheType().Size()]}
	d.encode(pages.Data, values)
	for at := 0; at < len(pages.Data); at += len(pages.Data) / ceilDiv(rank, pageSlots) {
		pages.Offsets, pages.Ahead = append(pages.Offsets, at), append(pages.Ahead, at+updateAhead)
	}
	return pages
}

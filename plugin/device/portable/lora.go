package portable

import (
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

type lowRank struct {
	spec device.LowRankSpec
	// slots holds, for each slot, an update for each part, or nil.
	slots [][]update
}

// update is a [device.LowRankPart] in float32.
type update struct {
	a, b  []float32
	scale float32
}

// NewLowRank implements [device.LoRA].
func (*Fallback) NewLowRank(spec device.LowRankSpec) (device.LowRank, error) {
	return &lowRank{spec: spec, slots: make([][]update, spec.Slots)}, nil
}

// SetLowRank implements [device.LoRA].
func (*Fallback) SetLowRank(w device.LowRank, slot int, parts []device.LowRankPart) error {
	updates := make([]update, len(parts))
	for i, p := range parts {
		updates[i] = update{p.A.Float32s(), p.B.Float32s(), p.Scale}
	}
	w.(*lowRank).slots[slot] = updates
	return nil
}

// ChooseSlots implements [device.LoRA].
func (f *Fallback) ChooseSlots(slots []int32) { f.slots = append(f.slots[:0], slots...) }

// AddLowRank implements [device.LoRA].
func (f *Fallback) AddLowRank(out []device.Tensor, x device.Tensor, w device.LowRank) {
	if !slices.ContainsFunc(f.slots, func(slot int32) bool { return slot != device.NoSlot }) {
		return
	}
	layer, inputs, first := w.(*lowRank), f.read(&f.x, x), 0
	for part, outputs := range layer.spec.Outputs {
		result := out[0]
		if layer.spec.Split {
			result, first = out[part], 0
		}
		values := f.read(&f.out, result)
		for row, slot := range f.slots[:x.Rows] {
			if slot != device.NoSlot && layer.slots[slot] != nil {
				layer.slots[slot][part].addTo(values[row*result.Cols+first:][:outputs], inputs[row*x.Cols:][:x.Cols])
			}
		}
		f.dev.Write(result, values)
		first += outputs
	}
}

func (u update) addTo(out, x []float32) {
	low := make([]float32, len(u.a)/len(x))
	for i := range low {
		low[i] = float32(dot(x, u.a[i*len(x):]))
	}
	for i := range out {
		out[i] += u.scale * float32(dot(low, u.b[i*len(low):]))
	}
}

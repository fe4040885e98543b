package nn

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
	"github.com/belay-engine/belay/worker/internal/quant"
	"github.com/belay-engine/belay/worker/nn/rope"
)

func patterned(rows, cols, groupSize int, hasOffsets bool) *device.QuantizedWeight {
	return &device.QuantizedWeight{
		Bits: 4, GroupSize: groupSize, HasOffsets: hasOffsets, Rows: rows, Cols: cols,
		ReadRow: func(row int, codes []int8, scales, offsets []float32) {
			for i := range cols {
				codes[i] = int8((7*row+5*i+i/16)%16 - 8)
			}
			for g := range cols / groupSize {
				if scales[g] = float32(1 + row + g); hasOffsets {
					offsets[g] = float32(g-row) + 0.5
				}
			}
		},
	}
}

func TestCuttingQuantizedWeightsEqualsCuttingTheirFloats(t *testing.T) {
	m := newModel(program.Layout{Place: device.Place{Rank: 1, Size: 2}})
	reordered := m.heads(12, 6).rotary(&rope.Embedding{Size: 4}, 8).replicated().axis()
	for name, c := range map[string]struct {
		groupSize  int
		hasOffsets bool
		cols       axis
		want       int
	}{
		"whole":                   {64, true, whole(192), 64},
		"on borders":              {64, true, span(64, 128, 192), 64},
		"across a border":         {64, true, span(96, 96, 192), 32},
		"within a group":          {64, true, span(70, 40, 192), 40},
		"a scale per row":         {192, true, span(96, 96, 192), 96},
		"anywhere":                {64, true, span(63, 100, 192), 1},
		"padded":                  {48, false, m.heads(4, 48).padded(64).axis(), 64},
		"padded, and with offset": {48, true, m.heads(4, 48).padded(64).axis(), 16},
	} {
		q := patterned(72, 192, c.groupSize, c.hasOffsets)
		for _, rows := range []axis{whole(72), span(40, 40, 72), reordered} {
			own := cutPart(device.LinearPart{Quantized: q}, rows, c.cols)
			assert.Equal(t, c.want, own.Quantized.GroupSize, name)
			assert.Equal(t, cutArray(q.Dequantize(plugin.Float32), rows, c.cols).Float32s(), quant.Widen(own, plugin.Float32).Weight.Float32s(), name)
		}
	}
}

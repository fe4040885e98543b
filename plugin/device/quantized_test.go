package device

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
)

func TestDequantizeScalesAndShiftsEachGroup(t *testing.T) {
	q := QuantizedWeight{Bits: 4, GroupSize: 2, HasOffsets: true, Rows: 2, Cols: 4}
	q.ReadRow = func(row int, codes []int8, scales, offsets []float32) {
		copy(codes, []int8{-8, 7, 0, int8(row)})
		copy(scales, []float32{0.5, -2})
		copy(offsets, []float32{1, 0.25})
	}
	assert.Equal(t, []float32{-3, 4.5, 0.25, 0.25, -3, 4.5, 0.25, -1.75}, q.Dequantize(plugin.BFloat16).Float32s())
}

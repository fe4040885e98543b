package kernel

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func stateOf(dtype plugin.DType, k int, values []float32) Panels {
	return Panels{DType: dtype, K: k, Data: device.NewArray(dtype, k, values).Data}
}

func TestDeltaRuleMatchesItsTwin(t *testing.T) {
	// A twin's sum may fall on the other side of a rounding to the state's type.
	for dtype, tolerance := range map[plugin.DType]float64{plugin.Float32: 1e-5, plugin.Float16: 0x1p-9, plugin.BFloat16: 0x1p-6} {
		for _, k := range []int{1, 7, 32} {
			for cols := PanelCols; cols <= DeltaPanels*PanelCols; cols += PanelCols {
				for _, tokens := range []int{1, 4} {
					in := DeltaTokens{randomMatrix(1, tokens, k), randomMatrix(2, tokens, k), randomMatrix(3, tokens, cols), randomMatrix(4, tokens, 2)}
					generic{}.Scale(in.Key.Data, in.Key.Data, 0.3)
					requireTwins(t, fmt.Sprintf("%s, %d tokens on %d×%d", dtype, tokens, k, cols), tolerance, func(s Set) []float32 {
						out, src, dst := randomMatrix(5, tokens, cols), stateOf(dtype, k, random(6, k*cols)), stateOf(dtype, k, random(7, k*(cols+1)))
						s.DeltaRule(out, dst, src, in)
						both := device.Array{DType: dtype, Rows: 2*cols + 1, Cols: k, Data: slices.Concat(src.Data, dst.Data)}
						return append(out.Data, both.Float32s()...)
					})
				}
			}
		}
	}
}

// With a key of 1, no decay and a beta of 1, the first token writes its value to the
// state. The second writes nothing, and so reads what was stored.
func TestDeltaRuleRoundsItsStateToTheNearestEven(t *testing.T) {
	for _, c := range []struct {
		dtype       plugin.DType
		value, want []float32
	}{
		{plugin.Float32, []float32{1 + 0x1p-23, -3, 1e9, 0}, []float32{1 + 0x1p-23, -3, 1e9, 0}},
		{plugin.Float16, []float32{1 + 0x1p-11, -1 - 0x3p-11, 1e9, -1e9}, []float32{1, -1 - 0x1p-9, 65504, -65504}},
		{plugin.BFloat16, []float32{1 + 0x1p-8, -1 - 0x3p-8, 1 + 0x1p-8 + 0x1p-23, 0x1p99}, []float32{1, -1 - 0x1p-6, 1 + 0x1p-7, 0x1p99}},
	} {
		for _, set := range Available() {
			const cols = DeltaPanels * PanelCols
			ones, out := Matrix{Data: []float32{1}, Rows: 2, Cols: 1}, randomMatrix(1, 2, cols)
			state := stateOf(c.dtype, 1, make([]float32, cols))
			set.DeltaRule(out, state, state, DeltaTokens{
				Query: ones, Key: ones, Value: Matrix{Data: slices.Repeat(c.value, cols/4), Rows: 2, Cols: cols},
				Gates: Matrix{Data: []float32{1, 1, 1, 0}, Rows: 2, Cols: 2, Stride: 2},
			})
			assert.Equal(t, slices.Repeat(c.want, cols/4), out.Row(1), "%s, %s", set.Name(), c.dtype)
		}
	}
}

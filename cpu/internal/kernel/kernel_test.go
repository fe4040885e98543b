package kernel

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// random returns the same numbers between -1 and 1 for the same seed.
func random(seed uint64, n int) []float32 {
	source := rand.NewPCG(seed, 1)
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(int32(source.Uint64())) / (1 << 31)
	}
	return values
}

// randomMatrix leaves a gap after each row, which a kernel must not write to.
func randomMatrix(seed uint64, rows, cols int) Matrix {
	return Matrix{Data: random(seed, rows*(cols+3)), Rows: rows, Cols: cols, Stride: cols + 3}
}

// requireTwins checks that each accelerated set gives the generic one's result.
func requireTwins(t *testing.T, name string, tolerance float64, run func(Set) []float32) {
	want := run(generic{})
	for _, set := range accelerated() {
		for i, got := range run(set) {
			if !(math.Abs(float64(got-want[i])) <= tolerance) {
				require.Failf(t, "twins differ", "%s, element %d: generic gives %g, %s gives %g", name, i, want[i], set.Name(), got)
			}
		}
	}
}

func TestTilesMatchTheirTwins(t *testing.T) {
	for _, dtype := range []plugin.DType{plugin.BFloat16, plugin.Float16, plugin.Float32} {
		for _, k := range []int{1, 6, 16, 47} {
			w := Panels{DType: dtype, K: k, Data: device.NewArray(dtype, k, random(1, 28*PanelCols*max(k, 16))).Data}
			pages := Pages{DType: dtype, Data: w.Data, Ahead: []int{-1 << 40, 1 << 40, 0, 0, 0, 0, 0}}
			for _, page := range []int{3, 0, 1, 9, 4, 20, 7} {
				pages.Offsets = append(pages.Offsets, page*max(k, 16)*PanelCols*dtype.Size())
			}
			for rows := 1; rows <= 2*TileRows+1; rows++ {
				check := func(name string, cols int, run func(s Set, out, x Matrix)) {
					requireTwins(t, fmt.Sprintf("%s, %s, %d×%d", name, dtype, rows, k), 1e-5, func(s Set) []float32 {
						out := randomMatrix(2, rows, cols)
						run(s, out, randomMatrix(3, rows, k))
						return out.Data
					})
				}
				check("MatMul", 5*PanelCols, func(s Set, out, x Matrix) { s.MatMul(out, x, w, nil, 0, 5) })
				check("MatMul with bias, in parts", 13*PanelCols, func(s Set, out, x Matrix) {
					s.MatMul(out, x, w, random(4, out.Cols), 0, 1)
					s.MatMul(out, x, w, random(4, out.Cols), 1, 10)
					s.MatMul(out, x, w, random(4, out.Cols), 10, 13)
				})
				if rows <= TileRows && dtype != plugin.BFloat16 {
					check("Scores", 7*PanelCols, func(s Set, out, x Matrix) { s.Scores(out, x, pages) })
					check("Values", 7*PanelCols, func(s Set, out, x Matrix) { s.Values(out, x, pages) })
				}
			}
		}
	}
}

func TestTransposeMakesAColumnOfEachRow(t *testing.T) {
	for _, set := range Available() {
		for _, dtype := range []plugin.DType{plugin.Float16, plugin.Float32} {
			const k = 3 * PanelCols
			rows := device.NewArray(dtype, k, random(1, 20*k))
			var offsets [PanelCols]int
			for j := range offsets {
				offsets[j] = j * 7 % 20 * k * dtype.Size()
			}
			panel := Panels{DType: dtype, K: k, Data: make([]byte, k*PanelCols*dtype.Size()+1)}
			set.Transpose(panel, rows.Data, &offsets)
			for j := range offsets {
				column := make([]float32, k)
				panel.Unpack(column, j)
				require.Equal(t, rows.Slice(j*7%20, j*7%20+1).Float32s(), column, "%s, %s", set.Name(), dtype)
			}
			assert.Zero(t, panel.Data[panel.PanelBytes()])
		}
	}
}

func TestTransposeMatrixMatchesItsTwin(t *testing.T) {
	for _, rows := range []int{1, 16, 37} {
		for _, cols := range []int{3, 8, 18} {
			requireTwins(t, fmt.Sprintf("%d×%d", rows, cols), 0, func(s Set) []float32 {
				out := randomMatrix(1, cols, rows)
				s.TransposeMatrix(out, randomMatrix(2, rows, cols))
				return out.Data
			})
		}
	}
}

func TestAddReLUDropsNegativesAndKeepsNaN(t *testing.T) {
	for _, set := range Available() {
		sums := []float32{1, 1, 1}
		set.AddReLU(sums, []float32{3, -3, float32(math.NaN())}, -2)
		assert.Equal(t, "[-5 1 NaN]", fmt.Sprint(sums), set.Name())
	}
}

func TestQuantizersGiveTheBitsOfTheirTwins(t *testing.T) {
	const k = 2 * GroupInputs
	for _, set := range accelerated() {
		for _, dtype := range []plugin.DType{plugin.BFloat16, plugin.Float16, plugin.Float32} {
			src := Panels{DType: dtype, K: k, Data: device.NewArray(dtype, k, random(1, PanelCols*k)).Data}
			for _, q := range []Quantization{Int8, Int12, Int16} {
				want, got := make([]byte, 2*q.groupBytes()+1), make([]byte, 2*q.groupBytes()+1)
				generic{}.QuantizeWeights(Panels{Quantization: q, Data: want}, src)
				set.QuantizeWeights(Panels{Quantization: q, Data: got}, src)
				assert.Equal(t, want, got, "%s, %s to %d bits", set.Name(), dtype, q)
			}
			for bits := 2; bits <= 6; bits++ {
				want := Panels{K: k, Coding: Coding{Bits: bits, Group: BlockInputs}, Scratch: &Scratch{Data: make([]byte, blockBytes)}}
				got := want
				want.Data, got.Data = make([]byte, want.PanelBytes()+1), make([]byte, want.PanelBytes()+1)
				generic{}.QuantizeWeights(want, src)
				set.QuantizeWeights(got, src)
				assert.Equal(t, want.Data, got.Data, "%s, %s to %d bits", set.Name(), dtype, bits)
			}
		}
		for _, c := range []Coding{{}, {4, 32, false}, {5, 16, false}, {6, 32, false}, {8, 16, false}, {8, 32, false}} {
			f := Panels{Quantization: Int8, Coding: c}.RowFormat()
			for _, n := range []int{1, 63, 64, 65, 200} {
				want, got := random(1, f.Len(n)+1), random(1, f.Len(n)+1)
				generic{}.QuantizeRow(want, random(2, n), f)
				set.QuantizeRow(got, random(2, n), f)
				assert.Equal(t, arena.View[uint32](want), arena.View[uint32](got), "%s, %d for %v", set.Name(), n, c)
			}
		}
	}
}

func TestQuantizedTilesMatchTheirTwins(t *testing.T) {
	const panels = 8
	for _, q := range []Quantization{Int8, Int12, Int16} {
		for _, k := range []int{5, 64, 130} {
			w := Panels{K: k, Quantization: q, Data: make([]byte, panels*groups(k)*q.groupBytes())}
			w.Scratch = &Scratch{Data: make([]byte, w.ScratchBytes())}
			padded := groups(k) * GroupInputs * panels
			generic{}.QuantizeWeights(w, Panels{DType: plugin.Float32, K: padded, Data: arena.View[byte](random(1, padded*PanelCols))})
			for rows := 1; rows <= 11; rows++ {
				x := randomMatrix(0, rows, w.RowFormat().Len(k))
				for i := range rows {
					generic{}.QuantizeRow(x.Row(i), random(uint64(i), k), w.RowFormat())
				}
				requireTwins(t, fmt.Sprintf("%d×%d of %d bits", rows, k, q), 1e-5, func(s Set) []float32 {
					out := randomMatrix(2, rows, panels*PanelCols)
					s.MatMul(out, x, w, random(4, out.Cols), 0, 1)
					s.MatMul(out, x, w, random(4, out.Cols), 1, 3)
					s.MatMul(out, x, w, random(4, out.Cols), 3, panels)
					return out.Data
				})
			}
		}
	}
}

func TestCodedTilesMatchTheirTwins(t *testing.T) {
	const panels, k = 8, 128
	for _, c := range []Coding{{2, 16, true}, {3, 16, false}, {4, 32, false}, {4, 64, true}, {5, 32, true}, {6, 16, false}, {6, 32, true}, {8, 32, false}, {8, 16, true}} {
		w := Panels{K: k, Coding: c}
		w.Data, w.Scratch = arena.View[byte](random(1, panels*w.PanelBytes()/4)), &Scratch{Data: make([]byte, w.ScratchBytes())}
		for i := range w.Data { // Any bytes are codes, and these bits keep a float16 below 2⁻⁷.
			if w.Data[i] ^= byte(i * i >> 3); i%2 == 1 && i%c.sectionBytes() < c.headerBytes() {
				w.Data[i] &= 0x9f
			}
		}
		for _, rows := range []int{1, 2, 3, 4, 5, 6, 7} {
			x := randomMatrix(0, rows, w.RowFormat().Len(k))
			for i := range rows {
				generic{}.QuantizeRow(x.Row(i), random(uint64(i), k), w.RowFormat())
			}
			requireTwins(t, fmt.Sprintf("%d rows by %v", rows, c), 1e-5, func(s Set) []float32 {
				out := randomMatrix(2, rows, panels*PanelCols)
				s.MatMul(out, x, w, random(4, out.Cols), 0, 3)
				s.MatMul(out, x, w, random(4, out.Cols), 3, panels)
				return out.Data
			})
		}
	}
}

func TestElementwiseKernelsMatchTheirTwins(t *testing.T) {
	for name, run := range map[string]func(s Set, out, x, y []float32){
		"Scale":   func(s Set, out, x, _ []float32) { s.Scale(out, x, 0.3) },
		"Blend":   func(s Set, out, x, y []float32) { s.Blend(out, x, y, 0.3) },
		"MulAdd":  func(s Set, out, x, y []float32) { s.MulAdd(out, x, y) },
		"AddReLU": func(s Set, out, x, _ []float32) { s.AddReLU(out, x, -0.3) },
		"RMSNorm": func(s Set, out, x, y []float32) { s.RMSNorm(out, x, y, 0.01) },
		"Rotate":  func(s Set, out, x, y []float32) { s.Rotate(out, x[:max(2, len(x)&^1)], y) },
		"SwiGLU":  func(s Set, out, x, y []float32) { s.SwiGLU(out, x, y) },
		"GLU": func(s Set, out, x, y []float32) {
			s.GLU(out, x, y, Activation{Linear: 1.7, Cubic: 0.9, Limit: 0.6, Shift: 1})
		},
		"SigmoidGate": func(s Set, out, x, y []float32) { s.SigmoidGate(out, x, y) },
		"GELU":        func(s Set, out, x, _ []float32) { s.GELU(out, x, false) },
		"tanh GELU":   func(s Set, out, x, _ []float32) { s.GELU(out, x, true) },
		"LayerNorm":   func(s Set, out, x, y []float32) { s.LayerNorm(out, x, y, y[1:], 0.01) },
		"LayerNorm far from zero": func(s Set, out, x, y []float32) {
			s.Blend(x, x, slices.Repeat([]float32{1}, len(x)), 3000)
			s.LayerNorm(out, x, y, y[1:], 1e-12)
		},
		"Softmax": func(s Set, out, x, _ []float32) {
			s.Blend(out, x, slices.Repeat([]float32{1}, len(x)), -200) // Below the zeros of a masked load.
			peak, sum := s.Softmax(out[:len(x)])
			out[len(x)+8], out[len(x)+9] = peak, sum/float32(len(x))
		},
	} {
		for n := 1; n <= 85; n++ {
			requireTwins(t, fmt.Sprint(name, " of ", n), 1e-6, func(s Set) []float32 {
				out := random(1, n+10)
				run(s, out, random(2, n+8)[:n], random(3, n+8))
				return out
			})
		}
	}
}

func TestTailsUseTheVectorArithmetic(t *testing.T) {
	for _, set := range Available() {
		gate, up, together, alone := random(1, 29), random(2, 29), make([]float32, 29), make([]float32, 29)
		set.SwiGLU(together, gate, up)
		for i := range gate {
			set.SwiGLU(alone[i:], gate[i:i+1], up[i:])
		}
		assert.Equal(t, alone, together)
	}
}

func TestExpIsAccurateOverItsRange(t *testing.T) {
	for _, set := range Available() {
		x := make([]float32, 8600)
		for i := range x {
			x[i] = float32(-i) / 100
		}
		got := append(slices.Clone(x), -200, float32(math.Inf(-1)))
		set.Softmax(got)
		for i, v := range x {
			require.InEpsilon(t, math.Exp(float64(v)), got[i], 3e-7, "%s: exp(%g)", set.Name(), v)
		}
		assert.Equal(t, []float32{0, 0}, got[len(x):])

		silu := []float32{-1e4, 1e4, 3e38}
		set.SwiGLU(silu, silu, []float32{1, 1, 1})
		assert.InDeltaSlice(t, []float32{0, 1e4, 3e38}, silu, 1e-30)
	}
}

func TestGatesKeepANaN(t *testing.T) {
	nan := float32(math.NaN())
	for _, set := range Available() {
		out, gate, up := make([]float32, 7), []float32{nan, 1}, []float32{1, nan}
		set.SwiGLU(out, gate, up)
		set.GLU(out[2:], gate, up, Activation{Linear: 1, Limit: 7})
		set.SigmoidGate(out[4:], gate, up)
		set.GELU(out[6:], gate[:1], false)
		assert.Equal(t, "[NaN NaN NaN NaN NaN NaN NaN]", fmt.Sprint(out), set.Name())
	}
}

func TestToFloat16RoundsAndSaturates(t *testing.T) {
	inf := float32(math.Inf(1))
	x := []float32{1, 1 + 0x1p-11, 1 + 0x3p-11, 0x1p-24, 0x1p-26, 65520, -1e9, inf, -inf, float32(math.NaN())}
	want := []float32{1, 1, 1 + 0x1p-9, 0x1p-24, 0, 65504, -65504, 65504, -65504}
	for _, set := range Available() {
		out := device.Array{DType: plugin.Float16, Rows: 1, Cols: len(x), Data: make([]byte, 2*PanelCols)}
		set.ToFloat16(out.Data, x)
		got := out.Float32s()
		assert.Equal(t, want, got[:len(want)], set.Name())
		assert.True(t, math.IsNaN(float64(got[len(want)])), set.Name())
	}
}

func TestScanReadsEveryByte(t *testing.T) {
	for _, set := range Available() {
		data := make([]byte, 768)
		assert.False(t, set.Scan(data, 3, 512))
		for i := range data {
			data[i] = 1
			require.True(t, set.Scan(data, 3, 512), "%s misses byte %d", set.Name(), i)
			data[i] = 0
		}
	}
}

package kernel

import (
	"golang.org/x/sys/cpu"

	"github.com/belay-engine/belay/plugin"
)

const (
	cacheLine = 64
	// streamAhead is how many bytes before their use streamed weights are
	// prefetched.
	streamAhead = 1024
)

func accelerated() []Set {
	const f16c = 1 << 29
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA || features()&f16c == 0 {
		return nil
	}
	return []Set{&avx2{
		bf16: tiles{
			matmul: [...]matmulTile{matmulBF16x1, matmulBF16x2, matmulBF16x3, matmulBF16x4, matmulBF16x5, matmulBF16x6},
			pair:   matmulPairBF16,
		},
		f16: tiles{
			matmul: [...]matmulTile{matmulF16x1, matmulF16x2, matmulF16x3, matmulF16x4, matmulF16x5, matmulF16x6},
			pair:   matmulPairF16,
			scores: [...]scoresTile{scoresF16x1, scoresF16x2, scoresF16x3, scoresF16x4, scoresF16x5, scoresF16x6},
			values: [...]valuesTile{valuesF16x1, valuesF16x2, valuesF16x3, valuesF16x4, valuesF16x5, valuesF16x6},
		},
		f32: tiles{
			matmul: [...]matmulTile{matmulF32x1, matmulF32x2, matmulF32x3, matmulF32x4, matmulF32x5, matmulF32x6},
			pair:   matmulPairF32,
			scores: [...]scoresTile{scoresF32x1, scoresF32x2, scoresF32x3, scoresF32x4, scoresF32x5, scoresF32x6},
			values: [...]valuesTile{valuesF32x1, valuesF32x2, valuesF32x3, valuesF32x4, valuesF32x5, valuesF32x6},
		},
	}}
}

type (
	// A matmulTile prefetches from ahead bytes past w, and moves on by pace
	// bytes for each cache line of the panel.
	matmulTile func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, ahead, pace int)
	pairTile   func(out, x *float32, w *byte, gap, k int, bias *float32, ahead int)
	scoresTile func(out *float32, outStride int, x *float32, xStride int, base *byte, pages *int, n, k int)
	valuesTile func(out *float32, outStride int, x *float32, xStride int, base *byte, pages *int, k int)
)

// tiles holds the assembly for one type of panel, indexed by rows - 1.
type tiles struct {
	matmul [TileRows]matmulTile
	pair   pairTile
	scores [TileRows]scoresTile
	values [TileRows]valuesTile
}

// avx2 needs AVX2, FMA and F16C. Its methods check the bounds that the assembly
// relies on. The runtime cannot preempt assembly, so no call into it covers more
// than one tile or one row.
type avx2 struct{ bf16, f16, f32 tiles }

func (*avx2) Name() string { return "avx2" }

func (a *avx2) tiles(dtype plugin.DType) *tiles {
	switch dtype {
	case plugin.BFloat16:
		return &a.bf16
	case plugin.Float16:
		return &a.f16
	}
	return &a.f32
}

// first returns the address of s, which must have n elements.
func first[T any](s []T, n int) *T {
	_ = s[n-1]
	return &s[0]
}

// first returns the address of m, which must have that many rows.
func (m Matrix) first(rows int) *float32 { return first(m.Data, (rows-1)*m.Stride+m.Cols) }

// first returns the addresses of the data and the offsets, where n pages of
// size bytes must lie.
func (p Pages) first(n, size int) (*byte, *int) {
	for _, offset := range p.Offsets[:n] {
		first(p.Data[offset:], size)
	}
	return &p.Data[0], first(p.Offsets, n+Lookahead)
}

// biasAt returns the address of n elements of an optional bias.
func biasAt(bias []float32, col, n int) *float32 {
	if bias == nil {
		return nil
	}
	return first(bias[col:], n)
}

func (a *avx2) MatMul(out, x Matrix, w Panels, bias []float32) {
	t, size := a.tiles(w.DType), w.PanelBytes()
	x.Cols = w.K
	x.first(x.Rows)
	out.first(x.Rows)
	col := 0
	if x.Rows == 1 {
		for ; col+2*PanelCols <= out.Cols; col += 2 * PanelCols {
			t.multiplyPair(&out.Data[col], x.Row(0), w.Data[col/PanelCols*size:][:2*size], biasAt(bias, col, 2*PanelCols))
		}
	}
	count := (x.Rows + TileRows - 1) / TileRows
	for ; col+PanelCols <= out.Cols; col += PanelCols {
		panel, start := first(w.Data[col/PanelCols*size:], size), biasAt(bias, col, PanelCols)
		// One tile streams its panel. Several each fetch a share of the next
		// panel, so that memory is busy for as long as they compute.
		ahead, pace := streamAhead, cacheLine
		if count > 1 {
			ahead, pace = size, (cacheLine+count-1)/count
		}
		for row, left := 0, count; left > 0; left-- {
			rows := (x.Rows - row) / left
			t.matmul[rows-1](&out.Data[row*out.Stride+col], out.Stride, &x.Data[row*x.Stride], x.Stride,
				panel, w.K, start, ahead, pace)
			row += rows
			ahead += size / count
		}
	}
}

// multiplyPair multiplies one row by two panels. Near their end it carries on
// from the sums so far, with its prefetching turned to the next two.
func (t *tiles) multiplyPair(out *float32, x []float32, panels []byte, bias *float32) {
	size := len(panels) / 2
	step := size / len(x)
	head := max(0, len(x)-streamAhead/step)
	if head > 0 {
		t.pair(out, &x[0], &panels[0], size, head, bias, streamAhead)
		bias = out
	}
	t.pair(out, &x[head], &panels[head*step], size, len(x)-head, bias, 2*size-head*step)
}

func (a *avx2) Scores(out, q Matrix, keys Pages) {
	n := out.Cols / PanelCols
	base, pages := keys.first(n, q.Cols*PanelCols*keys.DType.Size())
	a.tiles(keys.DType).scores[q.Rows-1](out.first(q.Rows), out.Stride, q.first(q.Rows), q.Stride, base, pages, n, q.Cols)
}

func (a *avx2) Values(out, weights Matrix, values Pages) {
	rows, k := weights.Rows, weights.Cols
	out.Cols = PanelCols
	base, pages := values.first((k+PanelCols-1)/PanelCols, min(k, PanelCols)*PanelCols*values.DType.Size())
	a.tiles(values.DType).values[rows-1](out.first(rows), out.Stride, weights.first(rows), weights.Stride, base, pages, k)
}

func (*avx2) Softmax(x []float32) (peak, sum float32) { return softmax(&x[0], len(x)) }

func (*avx2) Scale(out, x []float32, a float32) { scale(first(out, len(x)), &x[0], len(x), a) }

func (*avx2) Blend(out, x, y []float32, a float32) {
	blend(first(out, len(x)), &x[0], first(y, len(x)), len(x), a)
}

func (*avx2) RMSNorm(out, x, weight []float32, eps float32) {
	rmsNorm(first(out, len(x)), &x[0], first(weight, len(x)), len(x), float32(len(x)), eps)
}

func (*avx2) Rotate(out, x, table []float32) {
	rotate(first(out, len(x)), &x[0], first(table, len(x)), len(x)/2)
}

func (*avx2) SwiGLU(out, gate, up []float32) {
	swiGLU(first(out, len(gate)), &gate[0], first(up, len(gate)), len(gate))
}

func (*avx2) ToFloat16(out []byte, x []float32) {
	toFloat16(first(out, 2*((len(x)+7)&^7)), &x[0], len(x))
}

func (*avx2) Scan(data []byte) bool {
	const stretch = 1 << 20
	half, seen := len(data)/2, false
	for at := 0; at < half; at += stretch {
		seen = scan(&data[at], &data[half+at], min(stretch, half-at), streamAhead) || seen
	}
	return seen
}

func (*avx2) Burn(rounds int) int {
	burn(rounds)
	return rounds * TileRows * PanelCols * 2
}

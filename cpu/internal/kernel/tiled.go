//go:build amd64 || arm64

package kernel

import (
	"unsafe"

	"github.com/belay-engine/belay/plugin"
)

const cacheLine = 64

type (
	// A matmulTile prefetches two streams, from ahead and from ahead+gap bytes
	// past w. They move on by pace bytes for each two cache lines of the panel.
	matmulTile func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, ahead, gap, pace int)
	// A sharedTile prefetches the next pace bytes from ahead at each half of a group.
	sharedTile func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, ahead *byte, pace int)
	// A wideTile covers [tiled.PanelsAtOnce] panels, each gap panels of size bytes after the last.
	wideTile   func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, gap, size int)
	scoresTile func(out *float32, outStride int, x *float32, xStride int, base *byte, pages, ahead *int, n, k int)
	valuesTile func(out *float32, outStride int, x *float32, xStride int, base *byte, pages, ahead *int, k int)
	// A deltaTile does one token. recalled holds key·src, and gets next·dst with the bits
	// that a matmulTile would give, which saves the next token a pass over the state. out
	// is written last, and may be the same as recalled.
	deltaTile func(out, recalled *float32, dst, src *byte, query, key, next, value *float32, n int, decay, beta float32)
)

// tiles holds the assembly for one type of panel, indexed by rows - 1.
type tiles struct {
	matmul [TileRows]matmulTile
	// shared, where it is set, is faster for a panel that several tiles read.
	shared [TileRows]sharedTile
	wide   [TileRows / 2]wideTile
	scores [TileRows]scoresTile
	values [TileRows]valuesTile
	delta  deltaTile
	// unpack, if it is set, turns n groups into those of Int16.
	unpack func(dst, src *byte, n int)
}

// tiled is the part of a set that multiplies with an architecture's assembly
// tiles. Its methods check the bounds that the assembly relies on. The runtime
// cannot preempt assembly, so no call into it covers more than one tile.
type tiled struct {
	generic
	bf16, f16, f32, int8, int16 tiles
	attend                      attendTiles
	// An architecture may leave these out, for the generic kernels. coded is indexed by bits.
	int12 tiles
	coded [9]codedTiles
}

func newTiled() tiled {
	return tiled{
		attend: attendTiles{TileRows, 1, keyProduct, valueProduct, columnSoftmax},
		bf16: tiles{
			matmul: [...]matmulTile{matmulBF16x1, matmulBF16x2, matmulBF16x3, matmulBF16x4, matmulBF16x5, matmulBF16x6},
			wide:   [...]wideTile{wideBF16x1, wideBF16x2, wideBF16x3},
			delta:  deltaBF16,
		},
		f16: tiles{
			matmul: [...]matmulTile{matmulF16x1, matmulF16x2, matmulF16x3, matmulF16x4, matmulF16x5, matmulF16x6},
			wide:   [...]wideTile{wideF16x1, wideF16x2, wideF16x3},
			scores: [...]scoresTile{scoresF16x1, scoresF16x2, scoresF16x3, scoresF16x4, scoresF16x5, scoresF16x6},
			values: [...]valuesTile{valuesF16x1, valuesF16x2, valuesF16x3, valuesF16x4, valuesF16x5, valuesF16x6},
			delta:  deltaF16,
		},
		f32: tiles{
			matmul: [...]matmulTile{matmulF32x1, matmulF32x2, matmulF32x3, matmulF32x4, matmulF32x5, matmulF32x6},
			wide:   [...]wideTile{wideF32x1, wideF32x2, wideF32x3},
			scores: [...]scoresTile{scoresF32x1, scoresF32x2, scoresF32x3, scoresF32x4, scoresF32x5, scoresF32x6},
			values: [...]valuesTile{valuesF32x1, valuesF32x2, valuesF32x3, valuesF32x4, valuesF32x5, valuesF32x6},
			delta:  deltaF32,
		},
		int8: tiles{
			matmul: [...]matmulTile{matmulI8x1, matmulI8x2, matmulI8x3, matmulI8x4, matmulI8x5, matmulI8x6},
			wide:   [...]wideTile{wideI8x1, wideI8x2, wideI8x3},
		},
		int16: tiles{
			matmul: [...]matmulTile{matmulI16x1, matmulI16x2, matmulI16x3, matmulI16x4, matmulI16x5, matmulI16x6},
			wide:   [...]wideTile{wideI16x1, wideI16x2, wideI16x3},
		},
	}
}

func (a *tiled) tiles(dtype plugin.DType) *tiles {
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

// first returns the addresses of the data and the two lists, which must have n
// pages of size bytes.
func (p Pages) first(n, size int) (base *byte, offsets, ahead *int) {
	for _, offset := range p.Offsets[:n] {
		first(p.Data[offset:], size)
	}
	return &p.Data[0], &p.Offsets[0], first(p.Ahead, n)
}

// biasAt returns the address of a panel's share of an optional bias.
func biasAt(bias []float32, panel int) *float32 {
	if bias == nil {
		return nil
	}
	return &bias[panel*PanelCols]
}

// checkMatMul checks the bounds of a MatMul's arguments.
func checkMatMul(out, x Matrix, w Panels, bias []float32) {
	x.Cols = w.RowFormat().Len(w.K)
	x.first(x.Rows)
	out.first(x.Rows)
	first(w.Data, out.Cols/PanelCols*w.PanelBytes())
	if bias != nil {
		first(bias, out.Cols)
	}
}

func (*tiled) PanelsAtOnce(rows int) int { return max(1, TileRows/max(rows, 2)) }

// panelOrder cuts the panels into [tiled.PanelsAtOnce] streams of equal length and takes one
// from each in turn, so that neighbouring ranges continue the same streams. A call ends at to.
type panelOrder struct{ streams, length, to int }

func (a *tiled) order(rows, panels, to int) panelOrder {
	streams := a.PanelsAtOnce(rows)
	return panelOrder{streams, panels / streams, min(to, panels)}
}

// at returns the i-th panel, and whether a wide tile can start there.
func (o panelOrder) at(i int) (panel int, wide bool) {
	if o.streams == 1 || i >= o.streams*o.length {
		return i, false
	}
	return i%o.streams*o.length + i/o.streams, i%o.streams == 0 && i+o.streams <= o.to
}

func (a *tiled) MatMul(out, x Matrix, w Panels, bias []float32, from, to int) {
	checkMatMul(out, x, w, bias)
	if w.coded() {
		a.matMulCoded(out, x, w, bias, from, to)
		return
	}
	t, size, order := a.tiles(w.DType), w.PanelBytes(), a.order(x.Rows, out.Cols/PanelCols, to)
	switch w.Quantization {
	case Int8:
		t = &a.int8
	case Int12:
		t = &a.int12
	case Int16:
		t = &a.int16
	}
	if t.matmul[0] == nil {
		a.generic.MatMul(out, x, w, bias, from, order.to)
		return
	}
	for i := from; i < order.to; i++ {
		panel, wide := order.at(i)
		if wide {
			t.wide[x.Rows-1](&out.Data[panel*PanelCols], out.Stride, &x.Data[0], x.Stride,
				&w.Data[panel*size], w.K, biasAt(bias, panel), order.length, size)
			i += order.streams - 1
			continue
		}
		with, weights := t, w.Data[panel*size:][:size]
		if t.unpack != nil && x.Rows > TileRows {
			with, weights = &a.int16, w.Scratch.Data[:w.unpackedBytes()]
			t.unpack(&weights[0], &w.Data[panel*size], groups(w.K))
		}
		with.multiply(out.Data[panel*PanelCols:], out.Stride, &x, weights, w.K, biasAt(bias, panel), w.following(panel, i+1 == order.to), size)
	}
}

// multiply runs x against one panel, in tiles of nearly equal height. Each tile
// prefetches a share of the size bytes at next, so that memory is busy for as long as
// they compute. A lone tile waits for memory, and fetches two halves at once.
func (t *tiles) multiply(out []float32, stride int, x *Matrix, panel []byte, k int, bias *float32, next []byte, size int) {
	count, ahead := ceilDiv(x.Rows, TileRows), int(uintptr(unsafe.Pointer(&next[0]))-uintptr(unsafe.Pointer(&panel[0])))
	pace := ceilDiv(2*cacheLine*size/len(panel), count)
	gap := pace / 2
	if count == 1 {
		gap, pace = size/2, pace/2
	}
	for row, tile := 0, 0; tile < count; tile++ {
		rows := (x.Rows - row) / (count - tile)
		if share := tile * size / count; count > 1 && t.shared[rows-1] != nil {
			t.shared[rows-1](&out[row*stride], stride, &x.Data[row*x.Stride], x.Stride,
				&panel[0], k, bias, &next[min(share, len(next)-1)], size/(2*count*groups(k))+1)
		} else {
			t.matmul[rows-1](&out[row*stride], stride, &x.Data[row*x.Stride], x.Stride, &panel[0], k, bias, ahead+share, gap, pace)
		}
		row += rows
	}
}

func (a *tiled) Scores(out, q Matrix, keys Pages) {
	n := out.Cols / PanelCols
	base, pages, ahead := keys.first(n, q.Cols*PanelCols*keys.DType.Size())
	a.tiles(keys.DType).scores[q.Rows-1](out.first(q.Rows), out.Stride, q.first(q.Rows), q.Stride, base, pages, ahead, n, q.Cols)
}

// checkValues checks the bounds of the arguments of Values.
func checkValues(out, weights Matrix, values Pages) {
	out.first(weights.Rows)
	weights.first(weights.Rows)
	rows := out.Cols - PanelCols + min(weights.Cols, PanelCols)
	values.first(ceilDiv(weights.Cols, PanelCols), rows*PanelCols*values.DType.Size())
}

func (a *tiled) Values(out, weights Matrix, values Pages) {
	checkValues(out, weights, values)
	tile := a.tiles(values.DType).values[weights.Rows-1]
	for col := 0; col <= out.Cols-PanelCols; col += PanelCols {
		tile(&out.Data[col], out.Stride, &weights.Data[0], weights.Stride,
			&values.from(col).Data[0], &values.Offsets[0], &values.Ahead[0], weights.Cols)
	}
}

func (a *tiled) Transpose(dst Panels, data []byte, offsets *[PanelCols]int) {
	size := dst.K * dst.DType.Size()
	for _, offset := range offsets {
		first(data[offset:], size)
	}
	if panel := first(dst.Data, size*PanelCols); dst.DType == plugin.Float32 {
		transpose32(panel, 4*PanelCols, &data[0], &offsets[0], dst.K)
	} else {
		transpose16(panel, 2*PanelCols, &data[0], &offsets[0], dst.K)
	}
}

// TransposeMatrix leaves to Go the edges that fill no square of the assembly.
func (a *tiled) TransposeMatrix(dst, src Matrix) {
	const side = 4
	rows, cols := src.Rows/PanelCols*PanelCols, src.Cols/side*side
	src.first(src.Rows)
	dst.Columns(0, src.Rows).first(src.Cols)
	var offsets [PanelCols]int
	for i := range offsets {
		offsets[i] = 4 * i * src.Stride
	}
	for top := 0; top < rows; top += PanelCols {
		transpose32((*byte)(unsafe.Pointer(&dst.Data[top])), 4*dst.Stride, (*byte)(unsafe.Pointer(&src.Data[top*src.Stride])), &offsets[0], cols)
	}
	if cols < src.Cols {
		a.generic.TransposeMatrix(dst.Slice(cols, src.Cols), src.Slice(0, rows).Columns(cols, src.Cols))
	}
	if rows < src.Rows {
		a.generic.TransposeMatrix(dst.Columns(rows, src.Rows), src.Slice(rows, src.Rows))
	}
}

func (a *tiled) DeltaRule(out Matrix, dst, src Panels, in DeltaTokens) {
	a.MatMul(out.Slice(out.Rows-1, out.Rows), in.Key.Slice(0, 1), src, nil, 0, out.Cols/PanelCols)
	for panel := range out.Cols / PanelCols {
		a.tiles(src.DType).delta.run(out, dst, src, &in, panel, panel+1)
	}
}

// run takes the tokens through panels from to to-1, which the tile covers. The last row of out
// must hold the first key times src, and is the tile's recalled until the result replaces it.
func (tile deltaTile) run(out Matrix, dst, src Panels, in *DeltaTokens, from, to int) {
	in.Query.Columns(0, src.K).first(out.Rows)
	in.Key.Columns(0, src.K).first(out.Rows)
	in.Value.Columns(0, to*PanelCols).first(out.Rows)
	out.Columns(0, to*PanelCols).first(out.Rows)
	col, last := from*PanelCols, out.Rows-1
	read, write := &src.Slice(from, to).Data[0], &dst.Slice(from, to).Data[0]
	for t := range out.Rows {
		gates := in.Gates.Row(t)
		tile(&out.Data[t*out.Stride+col], &out.Data[last*out.Stride+col], write, read,
			&in.Query.Data[t*in.Query.Stride], &in.Key.Data[t*in.Key.Stride], &in.Key.Data[min(t+1, last)*in.Key.Stride],
			&in.Value.Data[t*in.Value.Stride+col], src.K, gates[0], gates[1])
		read = write
	}
}

// geluTerms returns the odd polynomial whose sigmoid is GELU's Φ(x), from the term of x up. The
// exact Φ's is a minimax fit that leaves x·Φ(x) off by 7e-8 at most, and rises without end.
func geluTerms(approximate bool) [7]float32 {
	if approximate {
		return [7]float32{TanhLinear, TanhCubic}
	}
	return [...]float32{1.5957685, 0.07266857, -6.625991e-05, -0.00011048034, 7.938222e-06, -2.66893e-07, 3.611237e-09}
}

func (*tiled) Scan(data []byte, streams, ahead int) bool {
	return scan(&data[0], streams, len(data)/streams, ahead)
}

func (*tiled) Burn(rounds int) int {
	burn(rounds)
	return rounds * TileRows * PanelCols * 2
}

package kernel

import "github.com/belay-engine/belay/plugin"

// blockPanels is the most panels in a block: AVX-512's tile, in which a panel is
// one vector wide.
const blockPanels = 4

// streamAhead is how many bytes early a lone tile prefetches.
const streamAhead = 1024

// avx512 needs what avx2 does, and AVX-512 F, BW, DQ, VL and VNNI.
type avx512 struct{ avx2 }

func (*avx512) Name() string { return "avx512" }

func (*avx512) PanelsAtOnce(int) int { return blockPanels }

// MatMul runs x against the panels of a block in tiles of nearly equal height.
// Each tile prefetches a share of the panels that follow.
func (*avx512) MatMul(out, x Matrix, w Panels, bias []float32, from, to int) {
	checkMatMul(out, x, w, bias)
	multiply := matmul512F32
	switch {
	case w.Quantized:
		multiply = matmul512I8
	case w.DType == plugin.BFloat16:
		multiply = matmul512BF16
	case w.DType == plugin.Float16:
		multiply = matmul512F16
	}
	size, panels, count := w.PanelBytes(), out.Cols/PanelCols, (x.Rows+TileRows-1)/TileRows
	order, pace := streams{blockPanels, panels / blockPanels}, (cacheLine+count-1)/count
	for from < min(to, panels) {
		panel, n := order.next(from, to)
		from += n
		for row, tile := 0, 0; tile < count; tile++ {
			rows, ahead := (x.Rows-row)/(count-tile), size+tile*size/count
			if count == 1 {
				ahead = streamAhead
			}
			multiply(&out.Data[row*out.Stride+panel*PanelCols], out.Stride, &x.Data[row*x.Stride], x.Stride, rows,
				&w.Data[panel*size], w.K, biasAt(bias, panel), n, order.length, size, ahead, pace)
			row += rows
		}
	}
}

// blockWidth returns the panels in the widest block that fits that many columns.
func blockWidth(cols int) int {
	if cols >= blockPanels*PanelCols {
		return blockPanels
	}
	return min(cols/PanelCols, 2)
}

func (*avx512) Scores(out, q Matrix, keys Pages) {
	multiply, n := scores512F32, out.Cols/PanelCols
	if keys.DType == plugin.Float16 {
		multiply = scores512F16
	}
	base, _, _ := keys.first(n, q.Cols*PanelCols*keys.DType.Size())
	out.first(q.Rows)
	x := q.first(q.Rows)
	for page := 0; page < n; {
		width := blockWidth((n - page) * PanelCols)
		multiply(&out.Data[page*PanelCols], out.Stride, x, q.Stride, q.Rows, base, &keys.Offsets[page], &keys.Ahead[page], width, q.Cols)
		page += width
	}
}

func (*avx512) Values(out, weights Matrix, values Pages) {
	checkValues(out, weights, values)
	multiply := values512F32
	if values.DType == plugin.Float16 {
		multiply = values512F16
	}
	for col := 0; col <= out.Cols-PanelCols; {
		width := blockWidth(out.Cols - col)
		multiply(&out.Data[col], out.Stride, &weights.Data[0], weights.Stride, weights.Rows,
			&values.from(col).Data[0], &values.Offsets[0], &values.Ahead[0], width, weights.Cols)
		col += width * PanelCols
	}
}

func (*avx512) Softmax(x []float32) (peak, sum float32) { return softmax512(&x[0], len(x)) }

func (*avx512) SwiGLU(out, gate, up []float32) {
	swiGLU512(first(out, len(gate)), &gate[0], first(up, len(gate)), len(gate))
}

func (*avx512) Burn(rounds int) int {
	burn512(rounds)
	return rounds * TileRows * blockPanels * PanelCols * 2
}

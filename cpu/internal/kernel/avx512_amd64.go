package kernel

import "github.com/belay-engine/belay/plugin"

// A block is AVX-512's tile, in which a panel is one vector wide. Its 24 sums leave
// registers for a load of each panel and a factor.
const (
	// blockRows and blockPanels are the largest block of a MatMul.
	blockRows, blockPanels = 8, 3
	// attentionPanels is the most panels in a block of up to TileRows queries.
	attentionPanels = 4
)

// avx512 needs what avx2 does, and AVX-512 F, BW, DQ, VL and VNNI.
type avx512 struct{ avx2 }

func (*avx512) Name() string { return "avx512" }

func (*avx512) PanelsAtOnce(int) int { return blockPanels }

// MatMul runs x against neighbouring panels of floats in blocks of nearly equal height. Each
// prefetches a share of what comes next, so that memory is read as one stream,
// and for as long as they compute.
func (*avx512) MatMul(out, x Matrix, w Panels, bias []float32, from, to int) {
	checkMatMul(out, x, w, bias)
	to = min(to, out.Cols/PanelCols)
	if w.Quantized() {
		matMulQuantized(out, x, w, bias, from, to)
		return
	}
	multiply := matmul512F32
	switch w.DType {
	case plugin.BFloat16:
		multiply = matmul512BF16
	case plugin.Float16:
		multiply = matmul512F16
	}
	size, count := w.PanelBytes(), ceilDiv(x.Rows, blockRows)
	for ; from < to; from += blockPanels {
		n := min(blockPanels, to-from)
		next := w.following(from+n-1, from+n == to)
		for row, i := 0, 0; i < count; i++ {
			rows := (x.Rows - row) / (count - i)
			multiply(&out.Data[row*out.Stride+from*PanelCols], out.Stride, &x.Data[row*x.Stride], x.Stride, rows,
				&w.Data[from*size], w.K, biasAt(bias, from), n, size, &next[min(i*n*size/count, len(next)-1)], ceilDiv(cacheLine, count))
			row += rows
		}
	}
}

// blockWidth returns the panels in the widest block of queries that fits that many columns.
func blockWidth(cols int) int {
	if cols >= attentionPanels*PanelCols {
		return attentionPanels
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

func (a *avx512) DeltaRule(out Matrix, dst, src Panels, in DeltaTokens) {
	if src.DType != plugin.Float32 || out.Cols != DeltaPanels*PanelCols {
		a.avx2.DeltaRule(out, dst, src, in)
		return
	}
	a.MatMul(out.Slice(out.Rows-1, out.Rows), in.Key.Slice(0, 1), src, nil, 0, DeltaPanels)
	deltaTile(delta512F32).run(out, dst, src, &in, 0, DeltaPanels)
}

func (*avx512) MulAdd(sums, x, y []float32) {
	mulAdd512(first(sums, len(x)), &x[0], first(y, len(x)), len(x))
}

func (*avx512) Softmax(x []float32) (peak, sum float32) { return softmax512(&x[0], len(x)) }

func (*avx512) SwiGLU(out, gate, up []float32) {
	swiGLU512(first(out, len(gate)), &gate[0], first(up, len(gate)), len(gate))
}

func (*avx512) GLU(out, gate, up []float32, a Activation) {
	glu512(first(out, len(gate)), &gate[0], first(up, len(gate)), len(gate), a.Linear, a.Cubic, a.Limit, -a.Limit, a.Shift)
}

func (*avx512) SigmoidGate(out, gate, x []float32) {
	sigmoidGate512(first(out, len(gate)), &gate[0], first(x, len(gate)), len(gate))
}

func (*avx512) GELU(out, x []float32, approximate bool) {
	terms := geluTerms(approximate)
	gelu512(first(out, len(x)), &x[0], &terms[0], len(x))
}

func (*avx512) LayerNorm(out, x, weight, bias []float32, eps float32) {
	layerNorm512(first(out, len(x)), &x[0], first(weight, len(x)), first(bias, len(x)), len(x), float32(len(x)), eps)
}

func (*avx512) Burn(rounds int) int {
	burn512(rounds)
	return rounds * blockRows * blockPanels * PanelCols * 2
}

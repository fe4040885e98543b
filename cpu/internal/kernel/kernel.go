// Package kernel holds the CPU platform's arithmetic: a [Set] of kernels per
// instruction set, and the packed layout that they multiply by.
//
// Within one Set, the bits of a result depend on its own inputs only: never on
// the other rows or panels of a call, or on its place among them.
package kernel

//go:generate go -C _generate run . -out ../kernels_amd64.s -stubs ../kernels_amd64.go -pkg kernel
//go:generate go -C _generate run . -isa avx512 -out ../kernels_avx512_amd64.s -stubs ../kernels_avx512_amd64.go -pkg kernel
//go:generate go -C _generate run ./neon -out ../kernels_arm64.s -stubs ../kernels_arm64.go

import (
	"fmt"
	"math"
	"strings"

	"github.com/belay-engine/belay/plugin"
)

const (
	// PanelCols is the width of a panel: the outputs that are computed together.
	PanelCols = 16
	// TileRows is the most rows that share one load of a panel.
	TileRows = 6
	// QueryPanels is the most panels in a call of Attend.
	QueryPanels = 3
	// DeltaPanels is the most panels in a call of DeltaRule. For keys of 128 they take
	// 16 KiB, and so stay in the L1 cache.
	DeltaPanels = 2
	// QuantizedRows is the most rows in a MatMul by quantized panels.
	QuantizedRows = 8 * TileRows
	// AVX-512 needs rowSumsBytes for the sums of each of them, and keptBytes for unpacked weights.
	rowSumsBytes, keptBytes = 6 * lineBytes, 6 * 36 * lineBytes
)

// Set is the kernels of one instruction set. No dimension of an argument may be
// zero. A set for a new instruction set embeds the generic one, and overrides
// what it speeds up.
type Set interface {
	// Name names the instruction set.
	Name() string

	// MatMul sets out to bias + x·w, each element by sequential multiply-adds
	// in k order. out has PanelCols columns per panel, and so has bias, unless
	// it is nil. If w is quantized, the rows of x come from QuantizeRow, and each
	// multiply-add takes one group's exact dot product.
	//
	// One call does only panels from to to-1, counted in an order that the set
	// chooses for the shape: calls whose ranges cover the panels fill out.
	MatMul(out, x Matrix, w Panels, bias []float32, from, to int)

	// PanelsAtOnce returns how many panels MatMul reads side by side for that many
	// rows. It is fastest on ranges that start and end at multiples of it.
	PanelsAtOnce(rows int) int

	// Prefers returns the quantization that multiplies fastest, of those that are about as
	// close as 16-bit floats.
	Prefers() Quantization

	// QuantizeWeights sets dst's first panel to the quantized form of src's, whose
	// K is a multiple of GroupInputs. If dst is coded, it has fewer than 8 bits, groups
	// of BlockInputs and no offsets.
	QuantizeWeights(dst, src Panels)

	// QuantizeRow sets the first [RowFormat.Len] words of out to x in that format, which
	// is that of quantized panels.
	QuantizeRow(out, x []float32, f RowFormat)

	// Scores multiplies up to TileRows rows of q by one panel of keys for each
	// PanelCols columns of out.
	Scores(out, q Matrix, keys Pages)

	// Values adds weights·values to out, which has up to TileRows rows, by
	// continuing each element's sum. Each page supplies the next PanelCols rows
	// of values, as one panel after another for each PanelCols columns of out.
	// Rows past weights.Cols are not read.
	Values(out, weights Matrix, values Pages)

	// Attend takes queries through the next span of their keys and values. scratch has room for
	// one more element than there are keys, for each query.
	Attend(q Queries, span Span, scratch []float32)

	// Transpose fills the first panel of dst, which is float16 or float32, from rows of
	// K elements that lie scattered in data. Column j is the row that starts at
	// offsets[j]. K is a multiple of PanelCols.
	Transpose(dst Panels, data []byte, offsets *[PanelCols]int)

	// TransposeMatrix sets the first src.Rows columns of dst to the rows of src.
	TransposeMatrix(dst, src Matrix)

	// DeltaRule runs tokens through some columns of one head's state, and gives out a
	// row for each. The state has a row per element of a key, and is not quantized. It is
	// read from src, and left in dst, which may be the same. It is rounded to its type
	// after every token, so the bits do not depend on how tokens are divided among
	// calls. out has PanelCols columns per panel, and up to DeltaPanels of those.
	DeltaRule(out Matrix, dst, src Panels, in DeltaTokens)

	// Softmax replaces x by exp(x - peak), where peak is its largest element,
	// and leaves the division by the sum to the caller.
	Softmax(x []float32) (peak, sum float32)

	// Scale sets out to a·x. The two may be the same.
	Scale(out, x []float32, a float32)

	// Blend sets out to x + a·y. It may be the same as either.
	Blend(out, x, y []float32, a float32)

	// MulAdd adds x·y to sums, element by element.
	MulAdd(sums, x, y []float32)

	// AddReLU adds a·max(x, 0) to sums. A NaN in x stays one.
	AddReLU(sums, x []float32, a float32)

	// RMSNorm sets out to weight · x / sqrt(mean(x²) + eps). It may be the same as x.
	RMSNorm(out, x, weight []float32, eps float32)

	// LayerNorm sets out to bias plus the RMSNorm of x without its mean.
	LayerNorm(out, x, weight, bias []float32, eps float32)

	// Rotate turns each pair of x, half its length apart, by the cosines and
	// then the sines in table.
	Rotate(out, x, table []float32)

	// SwiGLU sets out to silu(gate)·up.
	SwiGLU(out, gate, up []float32)

	// GLU is SwiGLU with another activation.
	GLU(out, gate, up []float32, a Activation)

	// GELU sets out to x·Φ(x), with the normal distribution function or its tanh approximation.
	GELU(out, x []float32, approximate bool)

	// SigmoidGate sets out to sigmoid(gate)·x.
	SigmoidGate(out, gate, x []float32)

	// ToFloat16 rounds x to float16, saturating at the largest finite value. It
	// may overwrite out as far as the next multiple of PanelCols elements.
	ToFloat16(out []byte, x []float32)

	// Scan reads data, and reports whether any of it is not zero. A set may read it as that
	// many streams, which must be whole cache lines, and prefetch that many bytes ahead in each.
	Scan(data []byte, streams, ahead int) bool

	// Burn multiplies and adds as fast as it can for some rounds, and returns
	// the number of floating-point operations.
	Burn(rounds int) int
}

// Available returns the sets that this processor can run, the fastest first and
// the generic one last.
func Available() []Set { return append(accelerated(), generic{}) }

// Select returns the set of that name, or the fastest if name is empty.
func Select(name string) (Set, error) {
	var names []string
	for _, set := range Available() {
		if name == "" || name == set.Name() {
			return set, nil
		}
		names = append(names, set.Name())
	}
	return nil, fmt.Errorf("this processor has no %q kernels; it can run %s", name, strings.Join(names, " or "))
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// Activation is g·sigmoid(Linear·g + Cubic·g³)·(u + Shift). There g is the gate, cut
// off above Limit, and u is up, cut off at ±Limit.
type Activation struct{ Linear, Cubic, Limit, Shift float32 }

// GELU's tanh approximation is x·sigmoid(TanhLinear·x + TanhCubic·x³), since (1 + tanh(y))/2 is sigmoid(2y).
const (
	TanhLinear = 2 * math.Sqrt2 / math.SqrtPi
	TanhCubic  = 0.044715 * TanhLinear
)

// DeltaTokens holds the operands of a gated delta rule, with a row per token. A token
// sets the state S to decay·S + Keyᵀ·beta·(Value - decay·Key·S). Its result is Query·S.
type DeltaTokens struct {
	Query, Key, Value Matrix
	// Gates has two columns: decay and beta.
	Gates Matrix
}

// Queries is attention in progress, with a column of a float32 panel for each query. The
// softmax then runs down the columns, and never across a vector.
type Queries struct {
	// Panels holds the queries, and Sums their weighted sums of values.
	Panels, Sums []float32
	// Peaks holds each query's highest score so far. A weight is exp(score - peak), and Totals
	// holds their sums.
	Peaks, Totals []float32
}

// Slice returns panels from to to-1, for heads of that size.
func (q Queries) Slice(from, to, size int) Queries {
	from, to = from*PanelCols, to*PanelCols
	return Queries{q.Panels[from*size : to*size], q.Sums[from*size : to*size], q.Peaks[from:to], q.Totals[from:to]}
}

// Span is some keys and their values, a row for each.
type Span struct {
	Keys, Values Matrix
	// Last divides the queries' sums by their totals afterwards, which completes the attention.
	Last bool
	// Ahead, unless it is empty, is where two matrices like Keys start that a set may prefetch.
	Ahead [2][]float32
}

// Matrix is a view of rows that start Stride elements apart.
type Matrix struct {
	Data               []float32
	Rows, Cols, Stride int
}

// Row returns row i.
func (m Matrix) Row(i int) []float32 { return m.Data[i*m.Stride:][:m.Cols] }

// Slice returns rows from to to-1.
func (m Matrix) Slice(from, to int) Matrix {
	m.Data, m.Rows = m.Data[from*m.Stride:], to-from
	return m
}

// Columns returns columns from to to-1.
func (m Matrix) Columns(from, to int) Matrix {
	m.Data, m.Cols = m.Data[from:], to-from
	return m
}

// Pages is a list of float16 or float32 panels that lie scattered in Data.
type Pages struct {
	DType plugin.DType
	Data  []byte
	// Offsets holds where each panel starts.
	Offsets []int
	// Ahead holds, for each panel, where to prefetch as many bytes from while it
	// is read. Its entries need not lie within Data.
	Ahead []int
}

// from returns the values from column col on, a multiple of PanelCols.
func (p Pages) from(col int) Pages {
	p.Data = p.Data[col*PanelCols*p.DType.Size():]
	return p
}

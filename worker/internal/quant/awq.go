package quant

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const methodAWQ = "awq"

// awq is AutoAWQ's GEMM layout. The weights have a row per input, and they and the zero
// points hold eight outputs in each word: first the even ones, then the odd.
type awq struct {
	floats
	precision
}

func (c Config) awq() (newFormat, error) {
	var config struct {
		precision
		// The first releases spelled the precision so.
		OldBits      int `json:"w_bit"`
		OldGroupSize int `json:"q_group_size"`
	}
	if err := c.decode(&config); err != nil {
		return nil, err
	}
	p := precision{cmp.Or(config.Bits, config.OldBits), cmp.Or(config.GroupSize, config.OldGroupSize)}
	err := cmp.Or(c.only("version", "gemm"), c.only("format", "gemm"), c.only("checkpoint_format", "gemm"),
		c.only("zero_point", "true"), p.check(methodAWQ, 4))
	if backend, _ := c["backend"].(string); strings.EqualFold(backend, "llm-awq") {
		err = fmt.Errorf("backend %q in quantization_config is not supported, only AutoAWQ's GEMM layout", backend)
	}
	return func(w *checkpoint.Weights) Format { return awq{floats{w}, p} }, err
}

// Matrix goes by the tensors that the layer has, whatever modules_to_not_convert says.
func (f awq) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	if !f.weights.Has(layer + ".qweight") {
		return f.floats.Matrix(layer, rows, cols, bias)
	}
	w := integers{precision: f.precision, rows: rows, cols: cols, transposed: true}
	packed, errWeights := takeWords(f.weights, layer+".qweight", cols, ceilDiv(rows, 8))
	zeros, errZeros := takeWords(f.weights, layer+".qzeros", f.groups(cols), ceilDiv(rows, 8))
	if err := cmp.Or(errWeights, errZeros, w.take(f.weights, layer+".scales", "")); err != nil {
		return Matrix{}, err
	}
	place := func(row int) int { return row%8/2 + row%2*4 }
	column := packed.columns()
	w.zero = func(row, group int) int { return f.field(zeros.at(group, row/8), place(row)) }
	w.codes = func(row int, codes []int8) {
		column(row/8, func(words []byte) {
			at, shift := place(row)/2, place(row)%2*4
			for i := range codes {
				codes[i] = int8(words[4*i+at]>>shift&15) - 8
			}
		})
	}
	return w.matrix(f.weights, layer, bias)
}

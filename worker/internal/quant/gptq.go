package quant

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

const methodGPTQ = "gptq"

// gptq is the format of AutoGPTQ and GPTQModel. The weights have a column per output, and
// consecutive inputs in each word. The zero points have consecutive outputs in each word.
type gptq struct {
	floats
	// precisions starts with the model's, and goes on with those of single layers.
	precisions []precision
	symmetric  bool
	// v1 stores each zero point less one.
	v1 bool
}

func (c Config) gptq() (newFormat, error) {
	config := struct {
		precision
		Symmetric bool                 `json:"sym"`
		Format    string               `json:"format"`
		Stored    string               `json:"checkpoint_format"`
		Dynamic   map[string]precision `json:"dynamic"`
	}{Symmetric: true}
	err := cmp.Or(c.only("checkpoint_format", "gptq", "gptq_v2"), c.only("format", "gptq", "gptq_v2"),
		c.only("is_marlin_format", "false"), c.only("pack_dtype", "int32"), c.absent("adapter", "rotation"), c.decode(&config))
	f := gptq{
		precisions: []precision{config.precision}, symmetric: config.Symmetric,
		v1: !strings.EqualFold(cmp.Or(config.Stored, config.Format), "gptq_v2"),
	}
	for _, pattern := range slices.Sorted(maps.Keys(config.Dynamic)) {
		p := config.Dynamic[pattern]
		f.precisions = append(f.precisions, precision{cmp.Or(p.Bits, config.Bits), cmp.Or(p.GroupSize, config.GroupSize)})
	}
	for _, p := range f.precisions {
		err = cmp.Or(err, p.check(methodGPTQ, 4, 8))
	}
	return func(w *checkpoint.Weights) Format { f.floats = floats{w}; return f }, err
}

// Matrix goes by the tensors that the layer has.
func (f gptq) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	if !f.weights.Has(layer + ".qweight") {
		return f.floats.Matrix(layer, rows, cols, bias)
	}
	w, err := firstFit(f.precisions, func(p precision) (*integers, error) { return f.integers(p, layer, rows, cols) })
	if err != nil {
		return Matrix{}, err
	}
	// AutoGPTQ gives zeros to a layer that had no bias.
	if t, ok := f.weights.Tensor(layer + ".bias"); ok && !bias {
		if b, err := t.Array(rows); err == nil && !slices.ContainsFunc(b.Float32s(), func(v float32) bool { return v != 0 }) {
			f.weights.Skip(layer + ".bias")
		}
	}
	return w.matrix(f.weights, layer, bias)
}

func (f gptq) integers(p precision, layer string, rows, cols int) (*integers, error) {
	w, n := &integers{precision: p, rows: rows, cols: cols, transposed: true}, p.perWord()
	packed, errWeights := takeWords(f.weights, layer+".qweight", ceilDiv(cols, n), rows)
	zeros, errZeros := takeWords(f.weights, layer+".qzeros", p.groups(cols), ceilDiv(rows, n))
	if err := cmp.Or(errWeights, errZeros, w.take(f.weights, layer+".scales", layer+".g_idx")); err != nil {
		return nil, err
	}
	column := packed.columns()
	w.codes = func(row int, codes []int8) { column(row, func(words []byte) { p.unpack(codes, words) }) }

	// GPTQModel takes the ones off a whole word, so a zero point of 0 borrows from the next.
	ones := ^uint32(0) / (1<<p.Bits - 1)
	var missing uint32
	if f.v1 {
		missing = ones
	}
	centred := f.symmetric
	for group := 0; centred && group < zeros.rows; group++ {
		for col := range zeros.cols {
			centred = centred && zeros.at(group, col)+missing == ones<<(p.Bits-1)
		}
	}
	if !centred {
		w.zero = func(row, group int) int { return p.field(zeros.at(group, row/n)+missing, row%n) }
	}
	return w, nil
}

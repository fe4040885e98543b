package model

import (
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// ModelSlim is the scheme of a checkpoint from Huawei's quantizer, as
// --quantization spells it.
const ModelSlim = "ascend"

// rule is what each of a quantizer's parameters must be.
type rule struct {
	holds func(float64) bool
	text  string
}

func integerIn(least, most float64) rule {
	return rule{
		func(v float64) bool { return v == math.Trunc(v) && v >= least && v <= most },
		fmt.Sprintf("a whole number from %.0f to %.0f", least, most),
	}
}

func scaleFrom(least float64) rule {
	return rule{func(v float64) bool { return v >= least && v <= math.MaxFloat32 }, fmt.Sprintf("finite, and at least %g", least)}
}

// numbers takes n parameters. After an error they are zeros.
func (l *loader) numbers(name string, n int, r rule) []float64 {
	var values []float64
	if t, ok := l.tensor(name); ok {
		values, l.err = t.Numbers(n)
		if i := slices.IndexFunc(values, func(v float64) bool { return !r.holds(v) }); i >= 0 {
			l.err = fmt.Errorf("%s: tensor %q holds %v, but each value must be %s", t.Path(), name, values[i], r.text)
		}
	}
	if l.err != nil {
		return make([]float64, n)
	}
	return values
}

// int8Weight takes some columns of a part, or returns nil if it is not quantized.
func (l *loader) int8Weight(p part, cols span) *device.Int8Weight {
	label := l.labels[p.name+".weight"]
	if label != checkpoint.StaticW8A8 && label != checkpoint.DynamicW8A8 {
		return nil
	}
	w := &device.Int8Weight{Rows: p.rows.count, Cols: cols.count}
	var matrix []byte
	if t, ok := l.tensor(p.name + ".weight"); ok {
		matrix, l.err = t.Int8s(p.rows.total, cols.total)
		l.int8Elements += int64(len(matrix))
	}
	if name := p.name + ".weight_offset"; l.holds(name) {
		l.numbers(name, p.rows.total, rule{func(v float64) bool { return v == 0 }, "0, as asymmetric weights are not supported"})
	}
	var offsets []float64
	scales := ".weight_scale"
	if label == checkpoint.StaticW8A8 {
		// deq_scale has the weight's scale in it, and quant_bias the bias.
		l.used[p.name+scales], l.used[p.name+".bias"], scales = true, true, ".deq_scale"
		offsets = l.numbers(p.name+".quant_bias", p.rows.total, integerIn(math.MinInt32, math.MaxInt32))
		w.Input = device.StaticInput{
			Scale:     float32(l.numbers(p.name+".input_scale", 1, scaleFrom(0x1p-24))[0]),
			ZeroPoint: int8(l.numbers(p.name+".input_offset", 1, integerIn(math.MinInt8, math.MaxInt8))[0]),
		}
	}
	w.Scales = share[float32](l.numbers(p.name+scales, p.rows.total, scaleFrom(0)), p.rows)
	if l.err != nil || l.dev == nil {
		return w
	}
	w.Data = cut(matrix, 1, p.rows, cols)
	if offsets != nil {
		shareOffsets(offsets, matrix, w.Input.ZeroPoint, cols)
		w.Offsets = share[int32](offsets, p.rows)
	}
	return w
}

// share converts the values of some rows.
func share[T float32 | int32](values []float64, rows span) []T {
	out := make([]T, rows.count)
	for i, v := range values[rows.first:min(rows.first+rows.count, rows.total)] {
		out[i] = T(v)
	}
	return out
}

// shareOffsets turns a layer's offsets into those of some of its columns. An offset
// is the bias, less the zero point times the row's sum. Each rank takes off its own
// columns' part of that: left to the first, it would be a large term in the others'
// results, which are rounded before they are added up.
func shareOffsets(offsets []float64, matrix []byte, zeroPoint int8, cols span) {
	if cols.isWhole() {
		return
	}
	shift := func(weights []byte) float64 {
		sum := 0
		for _, w := range weights {
			sum += int(int8(w))
		}
		return float64(sum * int(zeroPoint))
	}
	for i := range offsets {
		row := matrix[i*cols.total:][:cols.total]
		if cols.first == 0 {
			offsets[i] += shift(row[cols.count:])
		} else {
			offsets[i] = -shift(row[cols.first:][:cols.count])
		}
	}
}

// checkInt8 refuses the specs that [device.W8A8] is promised not to get.
func checkInt8(spec device.LinearSpec) error {
	first := spec.Parts[0]
	if spec.Embedding {
		return fmt.Errorf("%s quantizes the embedding %s, which is not supported", checkpoint.DescriptionFile, first.Name)
	}
	for _, p := range spec.Parts[1:] {
		if !spec.Split && (p.Int8 == nil || first.Int8 == nil || p.Int8.Input != first.Int8.Input) {
			return fmt.Errorf("%s and %s run as one matmul, so they need the same label in %s, and the same input_scale and input_offset",
				first.Name, p.Name, checkpoint.DescriptionFile)
		}
	}
	return nil
}

// normBias loads the bias that ModelSlim may give a norm. Zeros need none.
func (l *loader) normBias(layer string, size int) (t device.Tensor) {
	if l.labels == nil || !l.holds(layer+".bias") {
		return t
	}
	bias := l.take(layer+".bias", size)
	l.handOver(layer, func() (err error) {
		if slices.ContainsFunc(bias.Float32s(), func(v float32) bool { return v != 0 }) {
			t, err = l.dev.Upload(bias)
		}
		return err
	})
	return t
}

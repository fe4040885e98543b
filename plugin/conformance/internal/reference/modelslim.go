package reference

import (
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
)

// Label is a scheme of ModelSlim, as its description of a checkpoint spells it.
type Label string

// The schemes that [Model.SaveModelSlim] writes.
const (
	W8A8        Label = "W8A8"
	W8A8Dynamic Label = "W8A8_DYNAMIC"
	W4A8Dynamic Label = "W4A8_DYNAMIC"
)

// A W8A8 layer takes inputs of up to about ±5, which have a deviation of about 1.
const inputScale, inputOffset = 5.0 / 128, 3

// of returns a layer's label in a checkpoint of the scheme l, or "" if it is not quantized.
func (l Label) of(layer string) Label {
	switch {
	case !strings.HasSuffix(layer, "_proj"):
		return ""
	case l == W8A8 && strings.HasSuffix(layer, "down_proj"): // Its inputs have no such bound.
		return W8A8Dynamic
	case l == W4A8Dynamic && !strings.Contains(layer, ".experts."):
		return W8A8Dynamic
	}
	return l
}

// SaveModelSlim quantizes a model without biases, and writes it into dir as ModelSlim
// would. It returns the model with the rounded weights, which leaves its inputs unrounded.
func (m *Model) SaveModelSlim(dir string, scheme Label) (*Model, error) {
	tensors, rounded := m.encode(), map[string]Tensor{}
	description := map[string]Label{"version": "1.0.0", "model_quant_type": scheme}
	for name, t := range m.stored {
		rounded[name], description[name] = t, "FLOAT"
		layer := strings.TrimSuffix(name, ".weight")
		if label := scheme.of(layer); label != "" {
			q := quantize(t, label)
			rounded[name] = Tensor{t.Shape, q.values}
			for suffix, tensor := range q.tensors(layer, label, t.Shape[0], t.Shape[1]) {
				tensors[layer+"."+suffix], description[layer+"."+suffix] = tensor, label
			}
		}
	}
	return New(m.Config, rounded), errors.Join(
		m.save(dir, "quant_model_weights.safetensors", tensors), writeJSON(dir, "quant_model_description.json", description))
}

// quantized is a matrix whose values are its codes times a scale for each row.
type quantized struct{ codes, values, scales []float64 }

func quantize(t Tensor, label Label) (q quantized) {
	most := 127.0
	if label == W4A8Dynamic {
		most = 7
	}
	for row := range slices.Chunk(t.Values, int(t.Shape[1])) {
		scale := toBFloat16(max(slices.Max(row), -slices.Min(row)) / most)
		for _, v := range row {
			code := max(-most, min(most, math.Round(v/scale)))
			q.codes, q.values = append(q.codes, code), append(q.values, code*scale)
		}
		q.scales = append(q.scales, scale)
	}
	return q
}

// tensors returns what ModelSlim stores for a layer, by the ends of their names.
func (q quantized) tensors(layer string, label Label, rows, cols uint64) map[string]safetensors.Tensor {
	all := map[string]safetensors.Tensor{
		"weight":        encode(safetensors.I8, q.codes, rows, cols),
		"weight_scale":  encode(safetensors.F32, q.scales, rows, 1),
		"weight_offset": encode(safetensors.F32, make([]float64, rows), rows, 1),
	}
	switch label {
	case W8A8:
		all["input_scale"] = encode(safetensors.BF16, []float64{inputScale}, 1)
		all["input_offset"] = encode(safetensors.BF16, []float64{inputOffset}, 1)
		all["deq_scale"] = encode(safetensors.F32, scaled(inputScale, q.scales), rows)
		all["quant_bias"] = encode(safetensors.I32, scaled(-inputOffset, sums(q.codes, cols)), rows)
	case W4A8Dynamic:
		// A byte holds one input's codes for two neighbouring outputs, the first in its low half.
		var packed []float64
		for pair := range slices.Chunk(q.codes, int(2*cols)) {
			for j, low := range pair[:cols] {
				packed = append(packed, 16*pair[int(cols)+j]+float64(int(low)&15))
			}
		}
		all["weight"] = encode(safetensors.I8, packed, rows/2, cols)
		parts := uint64(1)
		if strings.HasSuffix(layer, "down_proj") {
			parts = 16 // Up to so many ranks may share the columns.
		}
		all["scale_bias"] = encode(safetensors.F32, scaled(8, sums(q.values, cols/parts)), rows, parts)
	}
	return all
}

// sums adds up each run of n values.
func sums(values []float64, n uint64) []float64 {
	totals := make([]float64, len(values)/int(n))
	for i, v := range values {
		totals[i/int(n)] += v
	}
	return totals
}

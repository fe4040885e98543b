package reference

import (
	"encoding/json"
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/safetensors"
)

// Packing is a scheme of compressed-tensors for weights alone.
type Packing struct {
	// Bits is 4 or 8.
	Bits       int
	Asymmetric bool
}

const groupSize = 32

// SavePacked quantizes a model's projections, and writes it into dir in the format of
// compressed-tensors. It returns the model with the rounded weights.
func (m *Model) SavePacked(dir string, p Packing) (*Model, error) {
	tensors, rounded := m.encode(), map[string]Tensor{}
	for name, t := range m.stored {
		rounded[name] = t
		layer, ok := strings.CutSuffix(name, "_proj.weight")
		if !ok || t.Shape[1]%groupSize != 0 {
			continue
		}
		q, zeros := p.quantize(t.Values)
		rows, cols, perWord := t.Shape[0], t.Shape[1], uint64(32/p.Bits)
		layer, rounded[name] = layer+"_proj.", Tensor{t.Shape, q.values}
		delete(tensors, name)
		tensors[layer+"weight_packed"] = encode(safetensors.I32, p.pack(q.codes, 1), rows, cols/perWord)
		tensors[layer+"weight_scale"] = encode(safetensors.BF16, q.scales, rows, cols/groupSize)
		if p.Asymmetric {
			tensors[layer+"weight_zero_point"] = encode(safetensors.I32, p.pack(zeros, int(cols/groupSize)), rows/perWord, cols/groupSize)
		}
	}
	type object = map[string]any
	weights := object{"type": "int", "num_bits": p.Bits, "symmetric": !p.Asymmetric, "strategy": "group", "group_size": groupSize}
	config := object{"quantization_config": object{
		"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed", "ignore": []string{"lm_head", "re:.*gate$"},
		"config_groups": object{"group_0": object{"targets": []string{"Linear"}, "weights": weights}},
	}}
	text, err := json.Marshal(m.Config)
	return New(m.Config, rounded), errors.Join(
		err, json.Unmarshal(text, &config), m.save(dir, "model.safetensors", tensors), writeJSON(dir, "config.json", config))
}

// quantize returns unsigned codes and zero points. Each group's zero point is well off the
// last one's, so that a mistake shows.
func (p Packing) quantize(values []float64) (q quantized, zeros []float64) {
	half := float64(int(1) << (p.Bits - 1))
	for group := range slices.Chunk(values, groupSize) {
		zero := half
		if p.Asymmetric {
			zero += half / 8 * float64(len(zeros)%5-2)
		}
		scale := toBFloat16(max(slices.Max(group)/(2*half-1-zero), -slices.Min(group)/zero))
		for _, v := range group {
			code := max(0, min(2*half-1, math.Round(v/scale)+zero))
			q.codes, q.values = append(q.codes, code), append(q.values, (code-zero)*scale)
		}
		q.scales, zeros = append(q.scales, scale), append(zeros, zero)
	}
	return q, zeros
}

// pack fills each int32 with integers that are stride apart, the first in the lowest bits.
func (p Packing) pack(integers []float64, stride int) (words []float64) {
	for block := range slices.Chunk(integers, 32/p.Bits*stride) {
		for first := range stride {
			var word uint32
			for i := range 32 / p.Bits {
				word |= uint32(block[first+i*stride]) << (i * p.Bits)
			}
			words = append(words, float64(int32(word)))
		}
	}
	return words
}

package quant

import (
	"fmt"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// ggml is the format of a GGUF file, in which each matrix has a type of its own.
type ggml struct{ floats }

func openGGML(path string, config Config) (*Checkpoint, error) {
	if len(config) > 0 {
		return nil, fmt.Errorf("%s: a GGUF file takes no quantization_config", path)
	}
	weights, err := checkpoint.OpenGGUF(path)
	if err != nil {
		return nil, err
	}
	return &Checkpoint{Weights: weights, Format: ggml{floats{weights}}}, nil
}

func (g ggml) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	t, err := g.weights.Take(layer + ".weight")
	if err != nil {
		return Matrix{}, err
	}
	stored, data, err := t.GGML(rows, cols)
	part := device.LinearPart{Name: layer}
	if err == nil && bias {
		part.Bias, err = g.weights.Floats(layer+".bias", rows)
	}
	if err != nil {
		return Matrix{}, err
	}
	rowBytes := len(data) / rows
	row := func(i int) []byte { return data[stored.StoredRow(i)*rowBytes:][:rowBytes] }
	if !t.IsFloat() {
		part.Quantized = ggmlWeight(stored.Type, rows, cols, row)
		// The file does not say what the model was trained in, and bfloat16 cannot overflow.
		return groupedMatrix(part, plugin.BFloat16), nil
	}
	weight, err := t.Array(rows, cols)
	if !stored.Interleaved() {
		part.Weight = weight
		return floatMatrix(part), err
	}
	return computedMatrix(part, weight.DType, rows, cols, func(w device.Array) {
		for i := range rows {
			copy(w.Data[i*rowBytes:], row(i))
		}
	}), err
}

// ggmlWeight returns the matrix whose rows are blocks of a quantized type.
func ggmlWeight(t gguf.Type, rows, cols int, row func(int) []byte) *device.QuantizedWeight {
	layout := ggmlLayouts[t]
	weights, bytes := t.Block()
	groups := weights / layout.groupSize
	return &device.QuantizedWeight{
		Bits: layout.bits, GroupSize: layout.groupSize, HasOffsets: layout.hasOffsets, Rows: rows, Cols: cols,
		ReadRow: func(i int, codes []int8, scales, offsets []float32) {
			for data := row(i); len(data) > 0; data, codes, scales = data[bytes:], codes[weights:], scales[groups:] {
				layout.unpack(data, codes, scales, offsets)
				if layout.hasOffsets {
					offsets = offsets[groups:]
				}
			}
		},
	}
}

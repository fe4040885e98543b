package quant

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// floats is the format that transformers saves: a floating-point weight, and perhaps a bias.
type floats struct{ weights *checkpoint.Weights }

func (floats) Scheme() Scheme { return Scheme{} }

func (f floats) Matrix(layer string, rows, cols int, bias bool) (_ Matrix, err error) {
	if t, ok := f.weights.Tensor(layer + ".qweight"); ok {
		return Matrix{}, fmt.Errorf("%s: tensor %q is from GPTQ or AWQ, but the quantization_config in %s does not say so; "+
			"copy quantize_config.json or quant_config.json there, with its quant_method", t.Path(), layer+".qweight", checkpoint.ConfigFile)
	}
	part := device.LinearPart{Name: layer}
	if part.Weight, err = f.weights.Floats(layer+".weight", rows, cols); err == nil && bias {
		part.Bias, err = f.weights.Floats(layer+".bias", rows)
	}
	return floatMatrix(part), err
}

func (floats) NormBias(string, int) (device.Array, error) { return device.Array{}, nil }

func floatMatrix(part device.LinearPart) Matrix {
	return Matrix{DType: part.Weight.DType, HasBias: part.Bias.Data != nil, Read: func() device.LinearPart { return part }}
}

package quant

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// The labels that Belay supports. A tensor without one is taken as a float.
const (
	labelFloat       = "FLOAT"
	labelStaticW8A8  = "W8A8"
	labelDynamicW8A8 = "W8A8_DYNAMIC"
	labelDynamicW4A8 = "W4A8_DYNAMIC"
)

// modelSlim is the format of Huawei's quantizer. A description labels each tensor
// with its scheme.
type modelSlim struct {
	weights     *checkpoint.Weights
	description string
	labels      map[string]string
}

func modelSlimScheme() Scheme {
	return Scheme{Name: "ascend", Producer: "ModelSlim", File: descriptionFile}
}

func (*modelSlim) Scheme() Scheme { return modelSlimScheme() }

func (f *modelSlim) Matrix(layer string, rows, cols int, bias bool) (Matrix, error) {
	// A quantizer that shifts a layer's input gives it a bias, whatever config.json says.
	bias = bias || f.weights.Has(layer+".bias")
	switch label := cmp.Or(f.labels[layer+".weight"], labelFloat); label {
	case labelFloat:
		return floats{f.weights}.Matrix(layer, rows, cols, bias)
	case labelStaticW8A8:
		return f.static(layer, rows, cols)
	case labelDynamicW8A8:
		return f.dynamic(layer, rows, cols, 8, bias)
	case labelDynamicW4A8:
		return f.dynamic(layer, rows, cols, 4, bias)
	default:
		return Matrix{}, fmt.Errorf("%s: tensor %q has the scheme %s, which is not supported, only %s, %s and %s",
			f.description, layer+".weight", label, labelStaticW8A8, labelDynamicW8A8, labelDynamicW4A8)
	}
}

func (f *modelSlim) dynamic(layer string, rows, cols, bits int, bias bool) (Matrix, error) {
	w, err := f.integers(layer, rows, cols, bits, ".weight_scale")
	part := device.LinearPart{Name: layer, Int8: w}
	if err == nil && bias {
		part.Bias, err = f.weights.Floats(layer+".bias", rows)
	}
	m := Matrix{Form: Form{Bits: bits}, HasBias: bias, Read: func() device.LinearPart { return part }}
	if bits == 4 {
		m.Read = func() device.LinearPart { return unpackInt4(part) }
	}
	return m, err
}

func (f *modelSlim) static(layer string, rows, cols int) (Matrix, error) {
	// deq_scale has the weight's scale in it, and quant_bias the bias.
	f.weights.Skip(layer + ".weight_scale")
	f.weights.Skip(layer + ".bias")
	w, err := f.integers(layer, rows, cols, 8, ".deq_scale")
	offsets, errOffsets := numbers[int32](f.weights, layer+".quant_bias", rows, integerIn(math.MinInt32, math.MaxInt32))
	scale, errScale := numbers[float32](f.weights, layer+".input_scale", 1, scaleFrom(0x1p-24))
	zeroPoint, errZero := numbers[int8](f.weights, layer+".input_offset", 1, integerIn(math.MinInt8, math.MaxInt8))
	if err := cmp.Or(err, errOffsets, errScale, errZero); err != nil {
		return Matrix{}, err
	}
	w.Offsets, w.Input = offsets, device.StaticInput{Scale: scale[0], ZeroPoint: zeroPoint[0]}
	return Matrix{Form: Form{Bits: 8, Input: w.Input}, Read: func() device.LinearPart { return device.LinearPart{Name: layer, Int8: w} }}, nil
}

// integers takes a layer's weights, and the scales with that suffix. Weights of 4 bits
// are left packed.
func (f *modelSlim) integers(layer string, rows, cols, bits int, scales string) (*device.Int8Weight, error) {
	t, err := f.weights.Take(layer + ".weight")
	if err != nil {
		return nil, err
	}
	w := &device.Int8Weight{Rows: rows, Cols: cols}
	if bits == 4 {
		w.Data, err = f.packedInt4(t, layer, rows, cols)
	} else {
		w.Data, err = t.Int8s(rows, cols)
	}
	if err != nil {
		return nil, err
	}
	if name := layer + ".weight_offset"; f.weights.Has(name) {
		symmetric := rule{func(v float64) bool { return v == 0 }, "0, as asymmetric weights are not supported"}
		if _, err := numbers[float32](f.weights, name, rows, symmetric); err != nil {
			return nil, err
		}
	}
	w.Scales, err = numbers[float32](f.weights, layer+scales, rows, scaleFrom(0))
	return w, err
}

// NormBias leaves out a bias of zeros, which would cost an operator.
func (f *modelSlim) NormBias(layer string, size int) (device.Array, error) {
	if !f.weights.Has(layer + ".bias") {
		return device.Array{}, nil
	}
	bias, err := f.weights.Floats(layer+".bias", size)
	if err != nil || !slices.ContainsFunc(bias.Float32s(), func(v float32) bool { return v != 0 }) {
		return device.Array{}, err
	}
	return bias, nil
}

//go:build linux && cgo

package ascend

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// int8Projection is a matmul of int8 inputs and weights.
type int8Projection struct {
	weight, scales cann.Tensor
	// bias is absent, or int32 if input is static, or else float32.
	bias  cann.Tensor
	input device.StaticInput
	// inputScale and zeroPoint are a static input, on the device.
	inputScale, zeroPoint cann.Tensor
}

// roundedInput is where a Linear's input is rounded to.
type roundedInput struct{ values, tokenScales scratch }

var _ device.W8A8 = (*dev)(nil)

func (d *dev) NewInt8Linear(spec device.LinearSpec) (device.Linear, error) { return d.NewLinear(spec) }

func (d *dev) AddBias(x, bias device.Tensor) { d.stream.AddTo(matrix(x), vector(bias), 1) }

func (d *dev) newInt8Projection(parts []device.LinearPart) (*int8Projection, error) {
	p := &int8Projection{input: parts[0].Int8.Input}
	var scales []float32
	var offsets []int32
	for _, part := range parts {
		scales, offsets = append(scales, part.Int8.Scales...), append(offsets, part.Int8.Offsets...)
	}
	cols := parts[0].Int8.Cols
	if cols > cann.MaxInt8Inputs {
		return nil, fmt.Errorf("it has %d inputs, and Ascend's int8 matmul takes %d at most; raise --tensor-parallel-size", cols, cann.MaxInt8Inputs)
	}
	b, err := d.arena.alloc(len(scales) * cols)
	p.weight = cann.NewTensor(b.Addr, cann.Int8, len(scales), cols)
	for i, at := 0, b.Addr; i < len(parts) && err == nil; i++ {
		err = d.lib.Upload(at, parts[i].Int8.Data)
		at += cann.Addr(len(parts[i].Int8.Data))
	}
	if err != nil {
		return nil, err
	}
	if p.input != (device.StaticInput{}) {
		return p, d.uploadStatic(p, scales, offsets)
	}
	if bias := joinBiases(parts); bias != nil {
		p.bias, err = uploadVector(d, plugin.Float32, bias)
	}
	if err == nil {
		p.scales, err = uploadVector(d, plugin.Float32, scales)
	}
	return p, err
}

// uploadStatic gives each parameter the type that the operators want beside the device's.
func (d *dev) uploadStatic(p *int8Projection, scales []float32, offsets []int32) error {
	// The output's scales make up for the rounding of the input's.
	inputScale := device.NewArray(d.dtype, 1, []float32{p.input.Scale}).Float32s()[0]
	for i := range scales {
		scales[i] *= inputScale / p.input.Scale
	}
	var errs [4]error
	p.inputScale, errs[0] = d.uploadScalar(inputScale)
	p.bias, errs[1] = uploadVector(d, plugin.Int32, offsets)
	if d.dtype == plugin.Float16 {
		p.zeroPoint, errs[2] = uploadVector(d, plugin.Int32, []int32{int32(p.input.ZeroPoint)})
		p.scales, errs[3] = uploadVector(d, plugin.Int64, packScales(scales))
	} else {
		p.zeroPoint, errs[2] = d.uploadScalar(float32(p.input.ZeroPoint))
		p.scales, errs[3] = uploadVector(d, plugin.Float32, scales)
	}
	return cmp.Or(errs[:]...)
}

func (d *dev) uploadScalar(value float32) (cann.Tensor, error) {
	t, err := d.Upload(device.NewArray(d.dtype, 1, []float32{value}))
	return vector(t), err
}

// packScales gives scales the only form that a float16 result without token scales
// takes, which aclnnTransQuantParamV2 documents: the top 19 bits, and bit 46.
func packScales(scales []float32) []int64 {
	packed := make([]int64, len(scales))
	for i, s := range scales {
		packed[i] = int64((math.Float32bits(s)+0x1000)&0xffffe000) | 1<<46
	}
	return packed
}

func uploadVector[T int32 | int64 | float32](d *dev, dtype plugin.DType, values []T) (cann.Tensor, error) {
	data, err := binary.Append(nil, binary.LittleEndian, values)
	if err != nil {
		return cann.Tensor{}, err
	}
	t, err := d.uploadBytes(dtype, 1, data)
	return vector(t), err
}

// multiplyInt8 rounds x, unless the last projection has just done so in the same way.
func (d *dev) multiplyInt8(out, x device.Tensor, p, last *int8Projection) {
	rounded, fresh := d.borrowBytes(&d.rounded.values, cann.Int8, x.Rows, x.Cols), last == nil || last.input != p.input
	var tokenScales cann.Tensor
	if p.input == (device.StaticInput{}) {
		tokenScales = vector(d.borrow(&d.rounded.tokenScales, plugin.Float32, x.Rows, 1))
		if fresh {
			d.stream.DynamicQuant(rounded, tokenScales, matrix(x))
		}
	} else if fresh {
		d.stream.Quantize(rounded, matrix(x), p.inputScale, p.zeroPoint)
	}
	d.stream.QuantMatmul(matrix(out), rounded, p.weight, tokenScales, p.scales, p.bias)
}

// quantized returns spec with its weights in int8, for --quantization int8. As in
// ModelSlim's checkpoints, the embedding and the head keep their type.
func quantized(spec device.LinearSpec) device.LinearSpec {
	if spec.Embedding || spec.Head {
		return spec
	}
	spec.Parts = slices.Clone(spec.Parts)
	for i := range spec.Parts {
		p := &spec.Parts[i]
		p.Int8, p.Weight = quantizeRows(p.Weight), device.Array{}
	}
	return spec
}

// quantizeRows scales each row so that its largest weight is 127.
func quantizeRows(a device.Array) *device.Int8Weight {
	w := &device.Int8Weight{Rows: a.Rows, Cols: a.Cols, Data: make([]byte, a.Rows*a.Cols), Scales: make([]float32, a.Rows)}
	row := make([]float32, a.Cols)
	for i := range a.Rows {
		device.Decode(row, a.DType, a.Slice(i, i+1).Data)
		var largest float32
		for _, v := range row {
			largest = max(largest, v, -v)
		}
		// A weight that is not finite makes the scale so, and with it the output.
		if w.Scales[i] = largest / math.MaxInt8; w.Scales[i] > 0 {
			for j, v := range row {
				w.Data[i*a.Cols+j] = byte(int8(math.RoundToEven(float64(v / w.Scales[i]))))
			}
		}
	}
	return w
}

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
	// normScales and normZeroPoints repeat them for each input, if a norm is fused with the layer.
	normScales, normZeroPoints cann.Tensor
	inputs                     int
}

// roundedInput is where a Linear's input is rounded to.
type roundedInput struct {
	values, tokenScales scratch
	// The fused norms insist on a second result.
	unused, unusedScales scratch
}

var (
	_ device.W8A8      = (*dev)(nil)
	_ device.NormFuser = (*dev)(nil)
)

func (d *dev) NewInt8Linear(spec device.LinearSpec) (device.Linear, error) { return d.NewLinear(spec) }

func (d *dev) AddBias(x, bias device.Tensor) { d.stream.AddTo(matrix(x), vector(bias), 1) }

func (d *dev) newInt8Projection(parts []device.LinearPart) (*int8Projection, error) {
	p := &int8Projection{input: parts[0].Int8.Input, inputs: parts[0].Int8.Cols}
	var scales []float32
	var offsets []int32
	for _, part := range parts {
		scales, offsets = append(scales, part.Int8.Scales...), append(offsets, part.Int8.Offsets...)
	}
	if p.inputs > cann.MaxInt8Inputs {
		return nil, fmt.Errorf("it has %d inputs, and Ascend's int8 matmul takes %d at most; raise --tensor-parallel-size", p.inputs, cann.MaxInt8Inputs)
	}
	var err error
	if p.isStatic() {
		err = d.uploadStatic(p, scales, offsets)
	} else {
		err = d.uploadDynamic(p, scales, joinBiases(parts))
	}
	if err != nil {
		return nil, err
	}
	return p, d.uploadInt8(p, parts, len(scales))
}

func (p *int8Projection) isStatic() bool { return p.input != device.StaticInput{} }

// uploadInt8 stores the weights in format NZ, which the matmul reads without rearranging
// it, if this release takes the layer so.
func (d *dev) uploadInt8(p *int8Projection, parts []device.LinearPart, outputs int) error {
	x, out := d.placeholder(d.dtype, 1, p.inputs), d.placeholder(d.dtype, 1, outputs)
	p.weight = cann.NewTensor(address(x), cann.Int8, outputs, p.inputs).Tiled()
	tiled := d.stream.Accepts(func() { d.multiplyInt8(out, x, p, p) })
	// Either format is strips of columns, one after the other. The plain one has just one.
	rows, width := outputs, p.inputs
	if tiled {
		rows, width = roundUp(outputs, cann.TileRows), cann.TileCols
	}
	data, at := make([]byte, rows*roundUp(p.inputs, width)), 0
	for _, part := range parts {
		for row := range slices.Chunk(part.Int8.Data, p.inputs) {
			for col := 0; col < p.inputs; col += width {
				copy(data[col*rows+at:][:width], row[col:])
			}
			at += width
		}
	}
	b, err := d.arena.alloc(len(data))
	if err != nil {
		return err
	}
	if p.weight = cann.NewTensor(b.Addr, cann.Int8, outputs, p.inputs); tiled {
		p.weight = p.weight.Tiled()
	}
	return d.lib.Upload(b.Addr, data)
}

func (d *dev) uploadDynamic(p *int8Projection, scales, bias []float32) (err error) {
	if bias != nil {
		p.bias, err = uploadVector(d, plugin.Float32, bias)
	}
	if err == nil {
		p.scales, err = uploadVector(d, plugin.Float32, scales)
	}
	return err
}

// staticScale returns the scale of a static input as the device holds it.
func (d *dev) staticScale(p *int8Projection) float32 {
	return device.NewArray(d.dtype, 1, []float32{p.input.Scale}).Float32s()[0]
}

// uploadStatic gives each parameter the type that the operators want beside the device's.
func (d *dev) uploadStatic(p *int8Projection, scales []float32, offsets []int32) error {
	// The output's scales make up for the rounding of the input's.
	inputScale := d.staticScale(p)
	for i := range scales {
		scales[i] *= inputScale / p.input.Scale
	}
	var errs [4]error
	p.inputScale, errs[0] = d.uploadRepeated(inputScale, 1)
	p.bias, errs[1] = uploadVector(d, plugin.Int32, offsets)
	if d.dtype == plugin.Float16 {
		p.zeroPoint, errs[2] = uploadVector(d, plugin.Int32, []int32{int32(p.input.ZeroPoint)})
		p.scales, errs[3] = uploadVector(d, plugin.Int64, packScales(scales))
	} else {
		p.zeroPoint, errs[2] = d.uploadRepeated(float32(p.input.ZeroPoint), 1)
		p.scales, errs[3] = uploadVector(d, plugin.Float32, scales)
	}
	return cmp.Or(errs[:]...)
}

func (d *dev) uploadRepeated(value float32, n int) (cann.Tensor, error) {
	t, err := d.Upload(device.NewArray(d.dtype, n, slices.Repeat([]float32{value}, n)))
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
	rounded, tokenScales := d.roundedFor(x, p)
	switch {
	case last != nil && last.input == p.input:
	case p.isStatic():
		d.stream.Quantize(rounded, matrix(x), p.inputScale, p.zeroPoint)
	default:
		d.stream.DynamicQuant(rounded, tokenScales, matrix(x))
	}
	d.stream.QuantMatmul(matrix(out), rounded, p.weight, tokenScales, p.scales, p.bias)
}

// roundedFor returns room for x in int8, and for its scales unless they are static.
func (d *dev) roundedFor(x device.Tensor, p *int8Projection) (rounded, tokenScales cann.Tensor) {
	if !p.isStatic() {
		tokenScales = vector(d.borrow(&d.rounded.tokenScales, plugin.Float32, x.Rows, 1))
	}
	return d.borrowBytes(&d.rounded.values, cann.Int8, x.Rows, x.Cols), tokenScales
}

// FuseNorm takes a layer whose matmuls all round their input alike, if this release does.
func (d *dev) FuseNorm(w device.Linear) (bool, error) {
	p := w.(linear)[0].int8
	if slices.ContainsFunc(w.(linear), func(other projection) bool { return other.int8 == nil || other.int8.input != p.input }) {
		return false, nil
	}
	var errs [2]error
	switch {
	case !p.isStatic():
	case d.dtype == plugin.Float16:
		p.normScales, errs[0] = uploadVector(d, plugin.Float32, slices.Repeat([]float32{d.staticScale(p)}, p.inputs))
		p.normZeroPoints, errs[1] = uploadVector(d, plugin.Int32, slices.Repeat([]int32{int32(p.input.ZeroPoint)}, p.inputs))
	default:
		p.normScales, errs[0] = d.uploadRepeated(d.staticScale(p), p.inputs)
		p.normZeroPoints, errs[1] = d.uploadRepeated(float32(p.input.ZeroPoint), p.inputs)
	}
	if err := cmp.Or(errs[:]...); err != nil {
		return false, err
	}
	x := d.placeholder(d.dtype, 1, p.inputs)
	return d.stream.Accepts(func() { d.normAndRound(x, x, x, x, 1e-6, p) }), nil
}

func (d *dev) AddRMSNormLinear(out []device.Tensor, sum, x, residual, weight device.Tensor, eps float32, w device.Linear) {
	first := w.(linear)[0].int8
	d.normAndRound(sum, x, residual, weight, eps, first)
	for i, p := range w.(linear) {
		d.multiplyInt8(out[i], x, p.int8, first)
	}
}

func (d *dev) normAndRound(sum, x, residual, weight device.Tensor, eps float32, p *int8Projection) {
	rounded, tokenScales := d.roundedFor(x, p)
	n := cann.NormQuant{Out: rounded, Sum: matrix(sum), X1: matrix(x), X2: matrix(residual), Gamma: vector(weight), Eps: float64(eps)}
	if p.isStatic() {
		n.Unused = d.borrowBytes(&d.rounded.unused, cann.Int8, x.Rows, x.Cols)
		d.stream.StaticNormQuant(n, p.normScales, p.normZeroPoints)
		return
	}
	n.Unused = cann.NewTensor(d.borrowBytes(&d.rounded.unused, cann.Int8, 1, 1).Addr(), cann.Int8, 1)
	d.stream.DynamicNormQuant(n, tokenScales, vector(d.borrow(&d.rounded.unusedScales, plugin.Float32, x.Rows, 1)))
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

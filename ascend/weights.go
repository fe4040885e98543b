//go:build linux && cgo

package ascend

import (
	"fmt"
	"iter"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// uploadElements bounds a piece of an upload, and so the host memory that
// converting a weight takes.
const uploadElements = 8 << 20

// linear has a projection for each output tensor. Parts that are not split
// become one, and so one matmul. Split parts stay apart.
type linear []projection

type projection struct {
	weight device.Tensor
	// bias has no Storage if there is none.
	bias device.Tensor
	// shard is set if the weight is a rank's share of an embedding.
	shard *vocabShard
	// Either of these, if set, takes the place of the rest.
	int8       *int8Projection
	weightOnly *cann.WeightOnly
}

func (d *dev) Upload(a device.Array) (device.Tensor, error) {
	return d.stack(a)
}

func (d *dev) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	if spec.Vocab.Total > 0 {
		return d.newVocabShard(spec.Parts[0].Weight, spec.Vocab)
	}
	if d.scheme == schemeInt8 {
		spec = quantized(spec)
	}
	var l linear
	for parts := range projectionsOf(spec) {
		if d.scheme == schemeInt4 && !spec.Embedding && !spec.Head {
			parts = d.inInt4(parts)
		}
		p, err := d.newProjection(parts)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", parts[0].Name, err)
		}
		l = append(l, p)
	}
	return l, nil
}

// projectionsOf yields the parts of each output tensor.
func projectionsOf(spec device.LinearSpec) iter.Seq[[]device.LinearPart] {
	if spec.Split {
		return slices.Chunk(spec.Parts, 1)
	}
	return slices.Chunk(spec.Parts, len(spec.Parts))
}

func (d *dev) newProjection(parts []device.LinearPart) (p projection, err error) {
	if parts[0].Int8 != nil {
		p.int8, err = d.newInt8Projection(parts)
		return p, err
	}
	if parts[0].Quantized != nil {
		p.weightOnly, err = d.newWeightOnly(parts)
		return p, err
	}
	var weights []device.Array
	for _, part := range parts {
		weights = append(weights, part.Weight)
	}
	bias := joinBiases(parts)
	if p.weight, err = d.stack(weights...); err == nil && bias != nil {
		p.bias, err = d.Upload(device.NewArray(d.dtype, len(bias), bias))
	}
	return p, err
}

// joinBiases gives zeros to a part without a bias, unless all are without.
func joinBiases(parts []device.LinearPart) (bias []float32) {
	if !slices.ContainsFunc(parts, func(p device.LinearPart) bool { return p.Bias.Data != nil }) {
		return nil
	}
	for _, p := range parts {
		switch {
		case p.Bias.Data != nil:
			bias = append(bias, p.Bias.Float32s()...)
		case p.Int8 != nil:
			bias = append(bias, make([]float32, p.Int8.Rows)...)
		case p.Quantized != nil:
			bias = append(bias, make([]float32, p.Quantized.Rows)...)
		default:
			bias = append(bias, make([]float32, p.Weight.Rows)...)
		}
	}
	return bias
}

// uploadBytes uploads little-endian elements as they are, in rows of cols.
func (d *dev) uploadBytes(dtype plugin.DType, cols int, data []byte) (device.Tensor, error) {
	t, err := d.newTensor(dtype, len(data)/dtype.Size()/cols, cols)
	if err != nil {
		return t, err
	}
	return t, d.lib.Upload(address(t), data)
}

// stack uploads arrays of one width as one tensor, each below the last.
func (d *dev) stack(arrays ...device.Array) (device.Tensor, error) {
	rows := 0
	for _, a := range arrays {
		rows += a.Rows
	}
	t, err := d.NewTensor(rows, arrays[0].Cols)
	if err != nil {
		return t, err
	}
	rest, pieceRows := t, ceilDiv(uploadElements, t.Cols)
	for _, a := range arrays {
		for from := 0; from < a.Rows; from += pieceRows {
			piece := a.Slice(from, min(from+pieceRows, a.Rows)).As(d.dtype)
			if err := d.lib.Upload(address(rest), piece.Data); err != nil {
				return t, err
			}
			rest = rest.Slice(piece.Rows, rest.Rows)
		}
	}
	return t, nil
}

// UseScheme implements [device.Requantizer].
func (d *dev) UseScheme(scheme string) { d.scheme = scheme }

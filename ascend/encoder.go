//go:build linux && cgo

package ascend

import (
	"cmp"
	"math"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

var _ device.Encoder = (*dev)(nil)

func (d *dev) GELU(out, x device.Tensor, approximate bool) {
	d.stream.GELU(matrix(out), matrix(x), approximate)
}

type bidirectional struct {
	device.BidirectionalSpec
	// ends is a call's, as the operator takes them.
	ends []int64
}

func (d *dev) NewBidirectional(spec device.BidirectionalSpec) (device.Bidirectional, error) {
	if spec.MaxTokens > maxStepTokens {
		return nil, plugin.Refuse("the model's encoder takes up to %d rows at once, and Ascend's attention %d at most"+otherDevice,
			spec.MaxTokens, maxStepTokens)
	}
	a := &bidirectional{BidirectionalSpec: spec}
	if err := d.probeBidirectional(a); err != nil {
		return nil, err
	}
	return a, nil
}

// AttendBidirectional makes one call for as many sequences as the operator takes.
func (d *dev) AttendBidirectional(out, q, k, v device.Tensor, handle device.Bidirectional, ends []int32) {
	a, first := handle.(*bidirectional), 0
	for ends := range slices.Chunk(ends, maxStepSeqs) {
		a.ends = a.ends[:0]
		for _, end := range ends {
			a.ends = append(a.ends, int64(end)-int64(first))
		}
		end := int(ends[len(ends)-1])
		heads := func(t device.Tensor) cann.Tensor { return view(t.Slice(first, end), end-first, a.Heads, a.HeadSize) }
		d.stream.FusedAttention(cann.Attention{
			Out: heads(out), Query: heads(q), Keys: heads(k), Values: heads(v), KVLens: a.ends,
			Heads: a.Heads, KVHeads: a.Heads, Scale: float64(a.Scale),
		}, a.ends)
		first = end
	}
}

// probeBidirectional runs the operator on the model's own heads, because one installation
// is reported to accept this call and return the plain average of the values. In each of
// two sequences the last key takes nearly all the weight. Its value is 1 in the first
// and -1 in the second, and all other values are 0.
func (d *dev) probeBidirectional(a *bidirectional) error {
	const length, score, tolerance = 8, 10, 0.05
	cols, signs := a.Heads*a.HeadSize, []float32{1, -1}
	upload := func(element func(row, col int) float32) (device.Tensor, error) {
		values := make([]float32, len(signs)*length*cols)
		for i := range values {
			values[i] = element(i/cols, i%a.HeadSize)
		}
		return d.Upload(device.NewArray(d.dtype, cols, values))
	}
	when := func(condition bool, value float32) float32 {
		if condition {
			return value
		}
		return 0
	}
	q, qErr := upload(func(_, col int) float32 { return when(col == 0, 1) })
	k, kErr := upload(func(row, col int) float32 { return when(row%length == length-1 && col == 0, score/a.Scale) })
	v, vErr := upload(func(row, _ int) float32 { return when(row%length == length-1, signs[row/length]) })
	out, outErr := d.NewTensor(q.Rows, cols)
	if err := cmp.Or(qErr, kErr, vErr, outErr, d.Sync()); err != nil {
		return err
	}
	attend := func() { d.AttendBidirectional(out, q, k, v, a, []int32{length, 2 * length}) }
	if refusal := d.stream.Try(attend); refusal != nil {
		return plugin.Refuse("this CANN's attention does not take an encoder's %d heads of size %d; "+
			"install a later release, or use --device cpu (%w)", a.Heads, a.HeadSize, refusal)
	}
	attend()
	results, err := d.Read(out)
	for i, got := range results {
		if want := signs[i/cols/length]; math.IsNaN(float64(got)) || math.Abs(float64(got-want)) > tolerance {
			return plugin.Refuse("this CANN's attention is wrong without a mask: it gives %.3g in place of %g, where the plain average "+
				"of the values is %g; use another release, or --device cpu", got, want, want/length)
		}
	}
	return err
}

//go:build linux && cgo

package ascend

import (
	"cmp"
	"math"
	"runtime"
	"slices"
	"sync"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

var _ device.WeightOnly = (*dev)(nil)

// weightForm is the form of parts that are joined into one weight-only matmul.
type weightForm struct {
	// bits is 4 or 8: what holds the widest part's codes.
	bits, groupSize, rows, cols int
	hasOffsets                  bool
}

// formOf returns the parts' form, and whether they have one that CANN's matmuls take.
func formOf(parts []device.LinearPart) (f weightForm, ok bool) {
	for _, p := range parts {
		q := p.Quantized
		if q == nil || f.rows > 0 && q.GroupSize != f.groupSize {
			return f, false
		}
		f = weightForm{max(f.bits, roundUp(q.Bits, 4)), q.GroupSize, f.rows + q.Rows, q.Cols, f.hasOffsets || q.HasOffsets}
	}
	return f, max(f.rows, f.cols) <= cann.MaxWeightOnlyWidth && (f.perChannel() || f.groupSize%cann.GroupMultiple == 0) &&
		(f.bits == 8 || f.rows%cann.Int4PerInt32 == 0)
}

func (f weightForm) groups() int      { return f.cols / f.groupSize }
func (f weightForm) perChannel() bool { return f.groupSize == f.cols }

// suitsExperts reports whether the grouped matmul takes a form that the plain one does.
func (f weightForm) suitsExperts() bool { return f.perChannel() || f.bits == 4 && !f.hasOffsets }

// values returns the type and the width of the packed weights, which have a row per input.
func (f weightForm) values() (cann.DType, int) {
	if f.bits == 4 {
		return cann.Int32, f.rows / cann.Int4PerInt32
	}
	return cann.Int8, f.rows
}

func allFloats(parts []device.LinearPart) bool {
	return !slices.ContainsFunc(parts, func(p device.LinearPart) bool { return p.Quantized != nil })
}

// TakesQuantized declines an embedding, as no operator looks up quantized rows, and whatever
// --quantization int8 is to round again.
func (d *dev) TakesQuantized(spec device.LinearSpec) bool {
	for parts := range projectionsOf(spec) {
		if _, ok := formOf(parts); !ok && !allFloats(parts) {
			return false
		}
	}
	return !spec.Embedding && d.scheme != schemeInt8
}

func (d *dev) TakesQuantizedExperts(e device.Expert) bool {
	takes := func(parts ...device.LinearPart) bool {
		f, ok := formOf(parts)
		return ok && f.suitsExperts() || allFloats(parts)
	}
	return takes(e.Gate, e.Up) && takes(e.Down) && d.scheme != schemeInt8
}

// packedWeights is a matrix as [cann.WeightOnly] has it, in the host's memory.
type packedWeights struct {
	weightForm
	codes           []byte
	scales, offsets []float32
}

// stripRows is how many rows are transposed at once, within the processor's cache.
const stripRows = 128

// pack joins parts that have a form.
func pack(parts []device.LinearPart) packedWeights {
	f, _ := formOf(parts)
	p := packedWeights{f, make([]byte, f.cols*f.rows*f.bits/8), make([]float32, f.groups()*f.rows), make([]float32, f.groups()*f.rows)}
	var group sync.WaitGroup
	threads := min(runtime.GOMAXPROCS(0), ceilDiv(f.rows, stripRows))
	for thread := range threads {
		group.Go(func() {
			codes, scales, offsets := make([]int8, stripRows*f.cols), make([]float32, f.groups()), make([]float32, f.groups())
			for first := thread * stripRows; first < f.rows; first += threads * stripRows {
				rows := min(stripRows, f.rows-first)
				for i := range rows {
					readJoined(parts, first+i, codes[i*f.cols:][:f.cols], scales, offsets)
					p.putTerms(first+i, codes[i*f.cols:][:f.cols], scales, offsets)
				}
				p.putCodes(first, codes[:rows*f.cols])
			}
		})
	}
	group.Wait()
	return p
}

// readJoined reads a row of the parts, each of which is below the last.
func readJoined(parts []device.LinearPart, row int, codes []int8, scales, offsets []float32) {
	for ; row >= parts[0].Quantized.Rows; parts = parts[1:] {
		row -= parts[0].Quantized.Rows
	}
	clear(offsets)
	parts[0].Quantized.ReadRow(row, codes, scales, offsets)
}

// putTerms divides each offset by its scale, since CANN adds it first. Where that would
// overflow a float16, the codes are negligible, and the group is its offset alone.
func (p *packedWeights) putTerms(row int, codes []int8, scales, offsets []float32) {
	const largest = 1 << 15
	for g, scale := range scales {
		var shift float32
		if offsets[g] != 0 {
			shift = offsets[g] / scale
		}
		if math.Abs(float64(shift)) > largest {
			clear(codes[g*p.groupSize:][:p.groupSize])
			scale, shift = offsets[g], 1
		}
		p.scales[g*p.rows+row], p.offsets[g*p.rows+row] = scale, shift
	}
}

// putCodes transposes the rows from first on. Of two int4 outputs, the first is in the low half.
func (p *packedWeights) putCodes(first int, codes []int8) {
	for col := range p.cols {
		out := p.codes[(col*p.rows+first)*p.bits/8:][:len(codes)/p.cols*p.bits/8]
		for i := range out {
			if p.bits == 8 {
				out[i] = byte(codes[i*p.cols+col])
			} else {
				out[i] = byte(codes[2*i*p.cols+col])&0xf | byte(codes[(2*i+1)*p.cols+col])<<4
			}
		}
	}
}

// biasType is the only type that the matmuls of integer or grouped weights take a bias in.
func (d *dev) biasType() plugin.DType {
	if d.dtype == plugin.BFloat16 {
		return plugin.Float32
	}
	return d.dtype
}

func (d *dev) newWeightOnly(parts []device.LinearPart) (*cann.WeightOnly, error) {
	p, w := pack(parts), &cann.WeightOnly{}
	var first error
	upload := func(data []byte, dtype cann.DType, dims ...int) cann.Tensor {
		b, err := d.arena.alloc(len(data))
		if err == nil {
			err = d.lib.Upload(b.Addr, data)
		}
		first = cmp.Or(first, err)
		return cann.NewTensor(b.Addr, dtype, dims...)
	}
	floats := func(dtype plugin.DType, values []float32, dims ...int) cann.Tensor {
		return upload(device.NewArray(dtype, 1, values).Data, elementType(dtype), dims...)
	}
	dtype, width := p.values()
	w.Values, w.Scales = upload(p.codes, dtype, p.cols, width), floats(d.dtype, p.scales, p.groups(), p.rows)
	if p.hasOffsets {
		w.Offsets = floats(d.dtype, p.offsets, p.groups(), p.rows)
	}
	if bias := joinBiases(parts); bias != nil {
		w.Bias = floats(d.biasType(), bias, p.rows)
	}
	return w, first
}

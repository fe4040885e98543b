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

// expertStack holds one matmul's weights for all of a device's experts in a layer.
type expertStack struct {
	cann.GroupedWeights
	// bits is 4 or 8 for weights whose matmul takes int8 rows, and else zero.
	bits int
}

// stackLoader fills an expertStack, one expert at a time.
type stackLoader struct {
	dev           *dev
	count, loaded int
	stack         expertStack
}

// add uploads the next expert's matrix, whose rows are those of the parts in turn.
func (l *stackLoader) add(parts ...device.LinearPart) (err error) {
	switch l.dev.scheme {
	case schemeInt8:
		parts = quantized(device.LinearSpec{Parts: parts}).Parts
	case schemeInt4:
		parts = l.dev.inInt4(parts)
	}
	if l.loaded == 0 {
		l.stack.bits = bitsOf(parts[0])
	}
	for _, p := range parts {
		if bitsOf(p) != l.stack.bits {
			return fmt.Errorf("%s is not quantized as the layer's first expert is", p.Name)
		}
	}
	switch {
	case l.stack.bits > 0:
		err = l.addQuantized(joinInt8(parts))
	case parts[0].Quantized != nil:
		err = cmp.Or(l.addWeightOnly(pack(parts)), l.addBias(parts))
	default:
		err = cmp.Or(l.addFloat(parts), l.addBias(parts))
	}
	l.loaded++
	return err
}

func bitsOf(p device.LinearPart) int {
	if p.Int8 == nil {
		return 0
	}
	return cmp.Or(p.Int8.Bits, 8)
}

// addQuantized stores int4 weights as int8 in a shape that the int4 kernel does not take.
func (l *stackLoader) addQuantized(w device.Int8Weight) error {
	switch {
	case l.stack.bits == 8:
	case w.Cols%cann.Int4InputAlignment == 0 && w.Cols <= cann.MaxInt4Inputs &&
		w.Rows%cann.Int4PerInt32 == 0 && w.Rows <= cann.MaxGroupedWidth:
		return l.addInt4(w)
	default:
		l.dev.warnOnce("CANN's int4 matmul does not take this shape, so these experts take 8 bits a weight; "+
			"if tensor parallelism has sliced them, use --enable-expert-parallel", "inputs", w.Cols, "outputs", w.Rows)
	}
	return l.addInt8(w)
}

// put uploads the next expert's share of t, whose dims follow the number of experts.
// The first expert allocates t.
func (l *stackLoader) put(t *cann.Tensor, data []byte, dtype cann.DType, dims ...int) error {
	if l.loaded == 0 {
		b, err := l.dev.arena.alloc(l.count * len(data))
		if err != nil {
			return err
		}
		*t = cann.NewTensor(b.Addr, dtype, slices.Concat([]int{l.count}, dims)...)
	}
	return l.dev.lib.Upload(t.Addr()+cann.Addr(l.loaded*len(data)), data)
}

func (l *stackLoader) addFloat(parts []device.LinearPart) error {
	var data []byte
	for _, p := range parts {
		data = append(data, p.Weight.As(l.dev.dtype).Data...)
	}
	first := parts[0].Weight
	return l.put(&l.stack.Values, data, elementType(l.dev.dtype), len(parts)*first.Rows, first.Cols)
}

func (l *stackLoader) addWeightOnly(p packedWeights) error {
	d, dims := l.dev, []int{p.groups(), p.rows}
	if p.perChannel() {
		dims = dims[1:]
	}
	dtype, width := p.values()
	scales := device.NewArray(d.dtype, 1, p.scales).Data
	if err := cmp.Or(l.put(&l.stack.Values, p.codes, dtype, p.cols, width), l.put(&l.stack.Scales, scales, elementType(d.dtype), dims...)); err != nil {
		return err
	}
	if p.hasOffsets {
		return l.put(&l.stack.Offsets, device.NewArray(d.dtype, 1, p.offsets).Data, elementType(d.dtype), dims...)
	}
	// The operator wants offsets even so, and the layers share theirs.
	zeros, err := d.zerosOf(l.count * len(scales))
	l.stack.Offsets = cann.NewTensor(zeros, elementType(d.dtype), slices.Concat([]int{l.count}, dims)...)
	return err
}

// zerosOf returns that many bytes of zeros, which nothing may write.
func (d *dev) zerosOf(size int) (cann.Addr, error) {
	if addr, ok := d.zeros[size]; ok {
		return addr, nil
	}
	b, err := d.arena.alloc(size)
	if err != nil {
		return 0, err
	}
	d.zeros[size] = b.Addr
	return b.Addr, d.lib.Upload(b.Addr, make([]byte, size))
}

func (l *stackLoader) addBias(parts []device.LinearPart) error {
	bias, biasType := joinBiases(parts), l.dev.biasType()
	if bias == nil {
		return nil
	}
	return l.put(&l.stack.Bias, device.NewArray(biasType, 1, bias).Data, elementType(biasType), len(bias))
}

func (l *stackLoader) addInt8(w device.Int8Weight) error {
	if err := l.put(&l.stack.Values, w.Data, cann.Int8, w.Rows, w.Cols); err != nil {
		return err
	}
	scaleType := plugin.Float32
	if l.dev.dtype == plugin.BFloat16 {
		scaleType = plugin.BFloat16 // The operator takes no other for a bfloat16 result.
	}
	return l.put(&l.stack.Scales, device.NewArray(scaleType, 1, w.Scales).Data, elementType(scaleType), w.Rows)
}

func (l *stackLoader) addInt4(w device.Int8Weight) error {
	if err := l.put(&l.stack.Values, packInt4(w), cann.Int32, w.Cols, w.Rows/cann.Int4PerInt32); err != nil {
		return err
	}
	var scales []byte
	for _, scale := range w.Scales {
		scales = binary.LittleEndian.AppendUint64(scales, uint64(math.Float32bits(scale)))
	}
	if err := l.put(&l.stack.Scales, scales, cann.Uint64, 1, w.Rows); err != nil {
		return err
	}
	return l.put(&l.stack.Bias, device.NewArray(plugin.Float32, 1, int4Bias(w)).Data, cann.Float32, w.Rows)
}

// joinInt8 returns the parts' weights as one matrix, each below the last.
func joinInt8(parts []device.LinearPart) device.Int8Weight {
	w := device.Int8Weight{Cols: parts[0].Int8.Cols}
	for _, p := range parts {
		w.Rows, w.Data, w.Scales = w.Rows+p.Int8.Rows, append(w.Data, p.Int8.Data...), append(w.Scales, p.Int8.Scales...)
	}
	return w
}

// packInt4 transposes w, and puts two neighbouring outputs in each byte, the first in
// the low half. It works in strips of rows, which stay in the processor's cache.
func packInt4(w device.Int8Weight) []byte {
	const stripPairs = 16
	pairs := w.Rows / 2
	packed := make([]byte, w.Cols*pairs)
	for first := 0; first < pairs; first += stripPairs {
		for col := range w.Cols {
			for pair := first; pair < min(first+stripPairs, pairs); pair++ {
				at := 2*pair*w.Cols + col
				packed[col*pairs+pair] = w.Data[at]&0xf | w.Data[at+w.Cols]<<4
			}
		}
	}
	return packed
}

// int4Bias returns the Bias of [cann.GroupedWeights]. A checkpoint may store one too,
// but that is for its own split of the columns, which need not be this rank's.
func int4Bias(w device.Int8Weight) []float32 {
	bias := make([]float32, w.Rows)
	for i := range bias {
		sum := 0
		for _, v := range w.Data[i*w.Cols:][:w.Cols] {
			sum += int(int8(v))
		}
		bias[i] = float32(8*sum) * w.Scales[i]
	}
	return bias
}

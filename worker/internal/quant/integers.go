package quant

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// precision is how finely a layer is quantized.
type precision struct {
	Bits int `json:"bits"`
	// GroupSize is -1 for one group in a row.
	GroupSize int `json:"group_size"`
}

func (p precision) check(method string, bits ...int) error {
	switch {
	case !slices.Contains(bits, p.Bits):
		return fmt.Errorf("quantization_config (method %q) has weights of %d bits, which are not supported, only %v", method, p.Bits, bits)
	case p.GroupSize < 1 && p.GroupSize != -1:
		return fmt.Errorf("group_size in quantization_config (method %q) is %d, but must be positive, or -1 for a scale per output", method, p.GroupSize)
	}
	return nil
}

// perWord returns the number of integers that an int32 holds.
func (p precision) perWord() int { return 32 / p.Bits }

// span returns the number of inputs in a full group.
func (p precision) span(cols int) int {
	if p.GroupSize < 0 {
		return cols
	}
	return min(p.GroupSize, cols)
}

func (p precision) groups(cols int) int { return ceilDiv(cols, p.span(cols)) }

// field returns integer i of a word, counted from the lowest bits.
func (p precision) field(word uint32, i int) int { return int(word >> (i * p.Bits) & (1<<p.Bits - 1)) }

// unpack fills codes from the fields of consecutive words, and makes them signed.
func (p precision) unpack(codes []int8, words []byte) {
	if p.Bits == 8 {
		for i := range codes {
			codes[i] = int8(words[i] ^ 0x80)
		}
		return
	}
	for i, b := range words[:len(codes)/2] {
		codes[2*i], codes[2*i+1] = int8(b&15)-8, int8(b>>4)-8
	}
	if last := len(codes) - 1; last%2 == 0 {
		codes[last] = int8(words[last/2]&15) - 8
	}
}

// firstFit returns the layer in the first of the alternatives that its tensors fit, or else
// the first error. That spares matching the patterns by which a config assigns them to layers.
func firstFit[T, M any](alternatives []T, take func(T) (M, error)) (m M, first error) {
	for _, a := range alternatives {
		m, err := take(a)
		if err == nil {
			return m, nil
		}
		first = cmp.Or(first, err)
	}
	return m, first
}

// integers is what AWQ, GPTQ and compressed-tensors have in common: a weight is an
// unsigned integer, less its group's zero point, times its group's scale.
type integers struct {
	precision
	rows, cols int
	// codes reads a row's integers, less half of their range.
	codes func(row int, codes []int8)
	// zero is nil if every zero point is half of the range.
	zero func(row, group int) int
	// scales has a row per output, or if transposed per group.
	scales     device.Array
	transposed bool
	// groupOf is nil unless the checkpoint lists each input's group.
	groupOf []int32
}

// take takes the layer's scales, and its list of groups if there is one.
func (w *integers) take(weights *checkpoint.Weights, scales, groupOf string) (err error) {
	groups := w.groups(w.cols)
	shape := []int{w.rows, groups}
	if w.transposed {
		slices.Reverse(shape)
	}
	if w.scales, err = weights.Floats(scales, shape...); err != nil {
		return err
	}
	if t, _ := weights.Tensor(scales); !allFinite(w.scales) {
		return fmt.Errorf("%s: tensor %q holds a scale that is not finite", t.Path(), scales)
	}
	if weights.Has(groupOf) {
		w.groupOf, err = numbers[int32](weights, groupOf, w.cols, integerIn(0, float64(groups-1)))
	}
	return err
}

// allFinite looks only at exponents, as a large model has a billion scales.
func allFinite(a device.Array) bool {
	exponent, size := uint16(0x7f80), a.DType.Size()
	if a.DType == plugin.Float16 {
		exponent = 0x7c00
	}
	for at := size - 2; at < len(a.Data); at += size {
		if binary.LittleEndian.Uint16(a.Data[at:])&exponent == exponent {
			return false
		}
	}
	return true
}

// runs returns the longest equal runs of inputs that each lie in one stored group, and
// those groups. Activation order scatters a group, which leaves runs of one.
func (w *integers) runs() (size int, groups []int) {
	span := w.span(w.cols)
	size = GCD(span, w.cols)
	if w.groupOf != nil {
		size = w.cols
		for col := 1; col < w.cols; col++ {
			if w.groupOf[col] != w.groupOf[col-1] {
				size = GCD(size, col)
			}
		}
	}
	for col := 0; col < w.cols; col += size {
		if w.groupOf == nil {
			groups = append(groups, col/span)
		} else {
			groups = append(groups, int(w.groupOf[col]))
		}
	}
	return size, groups
}

// GCD returns the greatest common divisor of a and b.
func GCD(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// matrix returns the layer, with its bias if config.json calls for one.
func (w *integers) matrix(weights *checkpoint.Weights, layer string, bias bool) (_ Matrix, err error) {
	size, groups := w.runs()
	part := device.LinearPart{Name: layer, Quantized: &device.QuantizedWeight{
		Bits: w.Bits, GroupSize: size, HasOffsets: w.zero != nil, Rows: w.rows, Cols: w.cols,
		ReadRow: func(row int, codes []int8, scales, offsets []float32) {
			w.codes(row, codes[:w.cols])
			for i, group := range groups {
				at := row*w.scales.Cols + group
				if w.transposed {
					at = group*w.scales.Cols + row
				}
				device.Decode(scales[i:i+1], w.scales.DType, w.scales.Data[at*w.scales.DType.Size():])
				if w.zero != nil {
					offsets[i] = float32(1<<(w.Bits-1)-w.zero(row, group)) * scales[i]
				}
			}
		},
	}}
	if bias {
		part.Bias, err = weights.Floats(layer+".bias", w.rows)
	}
	return groupedMatrix(part, w.scales.DType), err
}

// words is a matrix of int32s, each of which holds several integers.
type words struct {
	data       []byte
	rows, cols int
}

func takeWords(weights *checkpoint.Weights, name string, rows, cols int) (words, error) {
	t, err := weights.Take(name)
	if err != nil {
		return words{}, err
	}
	data, err := t.Bytes(safetensors.I32, rows, cols)
	return words{data, rows, cols}, err
}

func (w words) at(row, col int) uint32 {
	return binary.LittleEndian.Uint32(w.data[4*(row*w.cols+col):])
}

// columns returns a function that lends use a column's words, one after another. It
// transposes a cache line's width at once, and keeps that for the neighbouring columns.
func (w words) columns() func(col int, use func(column []byte)) {
	const width = 16
	type band struct {
		first int
		data  []byte
	}
	bands := sync.Pool{New: func() any { return &band{-1, make([]byte, 4*width*w.rows)} }}
	return func(col int, use func([]byte)) {
		b := bands.Get().(*band)
		defer bands.Put(b)
		if first := col - col%width; b.first != first {
			b.first = first
			for row := range w.rows {
				for i := range min(width, w.cols-first) {
					binary.LittleEndian.PutUint32(b.data[4*(i*w.rows+row):], w.at(row, first+i))
				}
			}
		}
		use(b.data[4*(col-b.first)*w.rows:][:4*w.rows])
	}
}

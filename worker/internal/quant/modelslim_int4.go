package quant

import (
	"encoding/binary"
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// packedInt4 checks the weight t of a W4A8 layer, and returns its bytes unread.
// Each stored row holds two rows of weights, the first in the low half of each byte.
func (f *modelSlim) packedInt4(t checkpoint.Tensor, layer string, rows, cols int) ([]byte, error) {
	// scale_bias corrects for the way that CANN's kernel splits its input. It follows
	// from the weights, so a device computes it for the columns that it holds.
	f.weights.Skip(layer + ".scale_bias")

	if groups, ok := f.weights.Tensor(layer + ".weight_scale_second"); ok {
		return nil, fmt.Errorf("%s: tensor %q has a scale per group of inputs, which is not supported; use a W4A8 checkpoint with group_size 0",
			groups.Path(), layer+".weight_scale_second")
	}
	if _, err := t.Int8s(rows, cols); err == nil {
		return nil, fmt.Errorf("%s: tensor %q has a byte for each weight, but %s calls for two 4-bit weights in a byte, as in version 1.0.0 of ModelSlim's format",
			t.Path(), layer+".weight", labelDynamicW4A8)
	}
	if rows%2 != 0 {
		return nil, fmt.Errorf("%s: %s has %d outputs, but %s packs them in pairs", t.Path(), layer, rows, labelDynamicW4A8)
	}
	data, err := t.Int8s(rows/2, cols)
	if err != nil {
		return nil, fmt.Errorf("%w, with two 4-bit weights in a byte", err)
	}
	return data, nil
}

// unpackInt4 returns a copy of part with a byte for each weight, which is the form
// that a rank can slice anywhere and that any [device.W8A8] computes correctly.
func unpackInt4(part device.LinearPart) device.LinearPart {
	w, packed := *part.Int8, part.Int8.Data
	w.Data, w.Bits = make([]byte, w.Rows*w.Cols), 4
	for row := range w.Rows {
		extendNibbles(w.Data[row*w.Cols:][:w.Cols], packed[row/2*w.Cols:], uint(row%2*4))
	}
	part.Int8 = &w
	return part
}

// extendNibbles sets each byte of dst to the signed four bits at shift in that byte of
// src. It takes eight bytes at a time, as a large model has hundreds of billions.
func extendNibbles(dst, src []byte, shift uint) {
	extend := func(word uint64) uint64 {
		const eachByte = 0x0101010101010101
		word = word >> shift & (0x0f * eachByte)
		return word | word>>3&eachByte*0xf0
	}
	for ; len(dst) >= 8; dst, src = dst[8:], src[8:] {
		binary.LittleEndian.PutUint64(dst, extend(binary.LittleEndian.Uint64(src)))
	}
	for i := range dst {
		dst[i] = byte(extend(uint64(src[i])))
	}
}

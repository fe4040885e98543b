//go:build linux && cgo

package ascend

import (
	"math"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// int4Group is the size of a group under --quantization int4: the least that CANN takes.
const int4Group = cann.GroupMultiple

// inInt4 returns one matmul's floating-point parts in 4 bits, for --quantization int4. It
// leaves alone a shape that CANN does not take so.
func (d *dev) inInt4(parts []device.LinearPart) []device.LinearPart {
	if !allFloats(parts) {
		return parts
	}
	first, rounded := parts[0], make([]device.LinearPart, len(parts))
	for i, p := range parts {
		rounded[i] = device.LinearPart{Name: p.Name, Quantized: quantizeGroups(p.Weight, d.dtype), Bias: p.Bias}
	}
	if _, ok := formOf(rounded); ok && first.Weight.Cols%int4Group == 0 {
		return rounded
	}
	d.warnOnce("CANN's weight-only matmul does not take this shape, so such layers are not quantized",
		"layer", first.Name, "inputs", first.Weight.Cols, "outputs", first.Weight.Rows)
	return parts
}

// quantizeGroups rounds each row as it is read, to scales that dtype holds. There are no
// offsets, as the grouped matmul takes none.
func quantizeGroups(a device.Array, dtype plugin.DType) *device.QuantizedWeight {
	size := a.DType.Size()
	return &device.QuantizedWeight{
		Bits: 4, GroupSize: int4Group, Rows: a.Rows, Cols: a.Cols,
		ReadRow: func(row int, codes []int8, scales, _ []float32) {
			var group [int4Group]float32
			var stored [4]byte
			for g := range a.Cols / int4Group {
				device.Decode(group[:], a.DType, a.Data[(row*a.Cols+g*int4Group)*size:])
				scales[g] = bestScale(&group)
				device.Encode(stored[:], dtype, scales[g:g+1])
				device.Decode(scales[g:g+1], dtype, stored[:])
				for i, v := range &group {
					codes[g*int4Group+i] = int8(nearestInt4(v / scales[g]))
				}
			}
		},
	}
}

// nearestInt4 rounds and clamps. A NaN becomes 0.
func nearestInt4(v float32) float32 {
	if v != v {
		return 0
	}
	return float32(int32(min(max(v, -8), 7)+8.5) - 8)
}

// bestScale tries some grids that put the weight of the largest magnitude near -8, which has
// no positive twin. It fits each one's scale by least squares, and returns the one that leaves
// the least error. A weight that is not finite makes the scale so, and with it the output.
func bestScale(group *[int4Group]float32) float32 {
	var extreme, size float32
	for _, v := range group {
		if magnitude := max(v, -v); magnitude > size || v != v {
			extreme, size = v, magnitude
		}
	}
	if size == 0 || !(size <= math.MaxFloat32) {
		return size
	}
	var best, most float32
	for _, steps := range [...]float32{8, 7, 7.5, 8.5, 9} {
		// In units of the extreme, no square overflows or vanishes.
		var products, squares float32
		for _, v := range group {
			share := v / extreme
			code := nearestInt4(-steps * share)
			products, squares = products+code*share, squares+code*code
		}
		if explained := products * products / squares; explained > most {
			best, most = products/squares, explained
		}
	}
	return best * extreme
}

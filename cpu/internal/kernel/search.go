package kernel

import (
	"math"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// A search tries some scales for each group. The middle one gives the weight of the largest
// magnitude the lowest code, which has no positive twin.
const searchTries, searchStep = 8, 1.0 / 32

// blockSearch quantizes a block of a panel at src. It writes the scales and the unpacked
// codes, which are from -half to half-1.
type blockSearch func(scales, steps, src *byte, half float32)

// searchBlock is the twin of a [blockSearch]. It keeps the scale with the least squared error,
// in which a weight counts by its magnitude. Conversions rule out fused multiply-adds.
func searchBlock(header []byte, steps *[blockBytes]byte, dtype plugin.DType, src []byte, c Coding) {
	var wide [BlockInputs * PanelCols]float32
	device.Decode(wide[:], dtype, src)
	half := float32(c.zero())
	code := func(v float32) float32 {
		if !(v > -half) {
			return -half
		}
		return min(float32(math.RoundToEven(float64(v))), half-1)
	}
	for output := range PanelCols {
		var weights, sizes [BlockInputs]float32
		var extreme, lowest, total, best float32 = leastPeak, 0, 0, 0
		for k := range weights {
			w := wide[k*PanelCols+lane(dtype, output)]
			weights[k], sizes[k] = w, max(w, -w)
			extreme, lowest, total = max(extreme, w), min(lowest, w), total+sizes[k]
		}
		if -lowest > extreme {
			extreme = lowest
		}
		scale := [1]float32{}
		for try := range searchTries {
			var along, norm float32
			inverse := -half / extreme * (1 + float32(try-searchTries/2+1)*searchStep)
			for k, w := range weights {
				n := code(w * inverse)
				weighted := n * sizes[k]
				along, norm = along+float32(weighted*w), norm+float32(weighted*n)
			}
			if fit := along / norm; fit*along > best {
				best, scale[0] = fit*along, fit
			}
		}
		scale[0] += float32(total * 0) // A weight that is not finite reaches the results.
		device.Encode(header[2*output:], plugin.Float16, scale[:])
		device.Decode(scale[:], plugin.Float16, header[2*output:])
		inverse := 1 / scale[0]
		for k, w := range weights {
			steps[codeAt(output, k)] = byte(code(w*inverse) + half)
		}
	}
}

// searchPanel sets the first panel of dst, whose groups are single blocks of codes below 8
// bits, without offsets. Without assembly it uses the twin.
func searchPanel(dst, src Panels, assembly blockSearch) {
	c, size := dst.Coding, BlockInputs*PanelCols*src.DType.Size()
	steps := (*[blockBytes]byte)(dst.Scratch.Data)
	for b := range blocks(dst.K) {
		section, weights := dst.Data[b*c.sectionBytes():][:c.sectionBytes()], src.Data[b*size:][:size]
		if assembly != nil {
			assembly(&section[0], &steps[0], &weights[0], float32(c.zero()))
		} else {
			searchBlock(section, steps, src.DType, weights, c)
		}
		c.packBlock(section[halvesBytes:], steps)
	}
}

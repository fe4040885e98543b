package cpu

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// What --quantization can name.
const (
	noScheme    = "none"
	int4Scheme  = "int4"
	int8Scheme  = "int8"
	int16Scheme = "int16"
)

func schemes() []string { return []string{noScheme, int4Scheme, int8Scheme, int16Scheme} }

// defaultQuantization returns what weights become without --quantization.
func defaultQuantization(kernels kernel.Set, dtype plugin.DType) kernel.Quantization {
	if dtype == plugin.Float32 {
		return kernel.Unquantized
	}
	return kernels.Prefers()
}

// formatOf returns empty panels in the format for a linear layer's or an expert's floats.
func (d *dev) formatOf(weight device.Array, head bool) kernel.Panels {
	format := kernel.Panels{DType: d.dtype}
	switch d.quantization {
	case int4Scheme:
		format.Coding = kernel.Coding{Bits: 4, Group: kernel.BlockInputs}
		if head { // Its errors go straight into the logits. A Q4_0 file gives it more bits too.
			format.Coding.Bits = 6
		}
	case int8Scheme:
		format.Quantization = kernel.Int8
	case int16Scheme:
		format.Quantization = kernel.Int16
	case "":
		if q := defaultQuantization(d.kernels, d.dtype); q != kernel.Unquantized && !hasOutliers(weight) {
			format.Quantization = q
		}
	}
	return format
}

// hasOutliers judges from some rows whether a shared scale would cost a matrix too much
// precision. It would in two cases:
//
//   - Single weights dominate their groups, and leave the others few bits.
//   - One input's weights are far smaller than their neighbours. That is how a model
//     makes up for large activations, which would magnify the rounding.
func hasOutliers(w device.Array) bool {
	const (
		leastRows, oneRowIn = 16, 64
		// With normally distributed weights, a group's largest is 2.6 times their root mean
		// square, and 3.2 times their mean magnitude.
		mostOverRMS, mostOverInput = 4, 32
	)
	if w.Rows == 0 {
		return false
	}
	rows := min(w.Rows, max(leastRows, w.Rows/oneRowIn))
	row, shares := make([]float32, w.Cols), make([]float32, w.Cols)
	var peaks, squares float64
	for i := range rows {
		device.Decode(row, w.DType, w.Slice(i*w.Rows/rows, w.Rows).Data)
		for from := 0; from < w.Cols; from += kernel.GroupInputs {
			group := row[from:min(from+kernel.GroupInputs, w.Cols)]
			var largest uint32
			var sum float32
			for _, v := range group {
				largest, sum = max(largest, math.Float32bits(v)&math.MaxInt32), sum+v*v
			}
			if largest == 0 {
				continue
			}
			peak := math.Float32frombits(largest)
			peaks, squares = peaks+float64(len(group))*float64(peak*peak), squares+float64(sum)
			inverse := 1 / peak
			for k, v := range group {
				shares[from+k] += math.Float32frombits(math.Float32bits(v)&math.MaxInt32) * inverse
			}
		}
	}
	return peaks > mostOverRMS*mostOverRMS*squares ||
		slices.ContainsFunc(shares, func(share float32) bool { return share > 0 && share*mostOverInput < float32(rows) })
}

package kernel

import (
	"encoding/binary"
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

// GroupInputs is how many neighbouring inputs share a scale, in quantized weights
// and activations alike. A last group that is short is padded with zeros.
const GroupInputs = 64

// A quantized panel is a run of groups. A group holds int8 weights, those of
// inputs 0 and 1 for each output, then of inputs 2 and 3, and so on. It ends
// with each output's scale, laid out as one input of a bfloat16 panel.
//
// A quantized row of activations is a run of groups too, kept in 32-bit words:
// pairs of int16s, then a float32 scale. Sixteen bits keep the small activations
// beside an outlier, and AVX2 multiplies them nearly as fast as bytes that must not saturate.
const (
	groupWeights = GroupInputs * PanelCols
	groupBytes   = groupWeights + 2*PanelCols
	groupWords   = GroupInputs/2 + 1

	// A group's largest weight is about weightSteps times its scale. Cutting the
	// scale to bfloat16 can make that one more.
	weightSteps, activationSteps = 126, math.MaxInt16
	// leastPeak stands in for the largest magnitude in a group of zeros.
	leastPeak = 0x1p-80
)

func groups(inputs int) int { return (inputs + GroupInputs - 1) / GroupInputs }

// QuantizedLen returns the length of a quantized row of that many activations.
func QuantizedLen(inputs int) int { return groups(inputs) * groupWords }

// weightAt returns the offset in a group of an output's weight for one input.
func weightAt(output, input int) int { return (input/2*PanelCols+output)*2 + input%2 }

// scaleAt returns the offset in a group of an output's scale.
func scaleAt(output int) int { return groupWeights + 2*pairedLane(output) }

func weightScale(group []byte, output int) float32 {
	return math.Float32frombits(uint32(binary.LittleEndian.Uint16(group[scaleAt(output):])) << 16)
}

func (p Panels) unpackQuantized(out []float32, output int) {
	panel := p.Data[output/PanelCols*p.PanelBytes():]
	output %= PanelCols
	for k := range p.K {
		group := panel[k/GroupInputs*groupBytes:]
		out[k] = weightScale(group, output) * float32(int8(group[weightAt(output, k%GroupInputs)]))
	}
}

// peak returns the largest magnitude among every stride-th element of x, and at
// least leastPeak. A NaN wins, and so reaches the results through the scale.
func peak(x []float32, stride int) float32 {
	largest := math.Float32bits(leastPeak)
	for i := 0; i < len(x); i += stride {
		largest = max(largest, math.Float32bits(x[i])&math.MaxInt32)
	}
	return math.Float32frombits(largest)
}

// steps returns the whole number nearest to v·inverse.
func steps(v, inverse float32) int32 { return int32(math.RoundToEven(float64(float32(v * inverse)))) }

func (generic) QuantizeWeights(dst []byte, src Panels) {
	var wide [groupWeights]float32
	for g := range src.K / GroupInputs {
		device.Decode(wide[:], src.DType, src.Data[g*groupWeights*src.DType.Size():])
		group := dst[g*groupBytes:][:groupBytes]
		for output := range PanelCols {
			column := wide[lane(src.DType, output):]
			scale := math.Float32bits(peak(column, PanelCols)/weightSteps) >> 16
			binary.LittleEndian.PutUint16(group[scaleAt(output):], uint16(scale))
			inverse := 1 / weightScale(group, output)
			for k := range GroupInputs {
				group[weightAt(output, k)] = byte(steps(column[k*PanelCols], inverse))
			}
		}
	}
}

func (generic) QuantizeRow(out, x []float32) {
	for g := range groups(len(x)) {
		var padded [GroupInputs]float32
		copy(padded[:], x[g*GroupInputs:])
		words, scale := out[g*groupWords:][:groupWords], peak(padded[:], 1)/activationSteps
		inverse := 1 / scale
		for i := range GroupInputs / 2 {
			words[i] = math.Float32frombits(uint32(uint16(steps(padded[2*i], inverse))) | uint32(steps(padded[2*i+1], inverse))<<16)
		}
		words[groupWords-1] = scale
	}
}

// accumulateQuantized adds quantized rows times one quantized panel to out.
func accumulateQuantized(out, x Matrix, panel []byte) {
	for g := range len(panel) / groupBytes {
		group := (*[groupBytes]byte)(panel[g*groupBytes:])
		for i := range x.Rows {
			words, sums := (*[groupWords]float32)(x.Row(i)[g*groupWords:]), out.Row(i)
			for output := range sums {
				var dot int32
				for k := 0; k < GroupInputs; k += 2 {
					pair, at := int32(math.Float32bits(words[k/2])), weightAt(output, k)
					dot += int32(int16(pair))*int32(int8(group[at])) + pair>>16*int32(int8(group[at+1]))
				}
				sums[output] += float32(dot) * weightScale(group[:], output) * words[groupWords-1]
			}
		}
	}
}

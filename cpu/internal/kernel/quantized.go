package kernel

import (
	"encoding/binary"
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

// Quantization is a way to hold weights as integers. Its value is the bits in one.
type Quantization int

// Int16 takes the room of a 16-bit float, but multiplies up to twice as fast. Int12 has
// the same arithmetic, in three quarters of the room.
const (
	Unquantized Quantization = 0
	Int8        Quantization = 8
	Int12       Quantization = 12
	Int16       Quantization = 16
)

// GroupInputs is how many neighbouring inputs share a scale, in quantized weights
// and activations alike. A last group that is short is padded with zeros.
const GroupInputs = 64

// A quantized panel is a run of groups. A group holds integer weights, those of
// inputs 0 and 1 for each output, then of inputs 2 and 3, and so on. It ends
// with each output's scale, laid out as one input of a bfloat16 panel. In Int12,
// three such steps of int16s hold four: their own in the upper 12 bits, and in the
// others the high, the middle and the low bits of the fourth.
//
// A quantized row of activations is a run of groups too, kept in 32-bit words:
// pairs of int16s, then a float32 scale. Sixteen bits keep the small activations
// beside an outlier, and AVX2 multiplies them nearly as fast as bytes that must not saturate.
const (
	groupWeights = GroupInputs * PanelCols
	groupWords   = GroupInputs/2 + 1

	// A group's largest int8 weight is about weightSteps times its scale. Cutting the
	// scale to bfloat16 can make that one more.
	weightSteps, activationSteps = 126, math.MaxInt16
	// The magnitudes of a group's int16 weights add up to less than totalSteps
	// before rounding and 2¹⁶ after it, so that any dot product fits in 32 bits.
	totalSteps = 65000
	// leastPeak stands in for the largest magnitude in a group of zeros.
	leastPeak = 0x1p-80
)

func groups(inputs int) int { return ceilDiv(inputs, GroupInputs) }

func (q Quantization) groupBytes() int { return groupWeights*int(q)/8 + 2*PanelCols }

// weightAt returns the offset in a group of an output's weight for one input. For the
// fourth step of Int12, it is that of the high bits.
func (q Quantization) weightAt(output, input int) int {
	step, size := input/2, (int(q)+7)/8
	if q == Int12 {
		step = step/4*3 + step%4%3
	}
	return ((step*PanelCols+output)*2 + input%2) * size
}

// scaleAt returns the offset in a group of an output's scale.
func (q Quantization) scaleAt(output int) int { return groupWeights*int(q)/8 + 2*pairedLane(output) }

func (q Quantization) weight(group []byte, output, input int) int32 {
	at := q.weightAt(output, input)
	switch {
	case q == Int8:
		return int32(int8(group[at]))
	case q == Int12 && input/2%4 == 3:
		return int32(int8(group[at]<<4))<<4 | int32(group[at+lineBytes]&15<<4|group[at+2*lineBytes]&15)
	}
	return int32(int16(binary.LittleEndian.Uint16(group[at:]))) >> (16 - q)
}

// setWeight must be called for an output's inputs in order.
func (q Quantization) setWeight(group []byte, output, input int, n int32) {
	switch at := q.weightAt(output, input); {
	case q == Int8:
		group[at] = byte(n)
	case q == Int12 && input/2%4 == 3:
		for i := range 3 {
			group[at+i*lineBytes] |= byte(n>>(8-4*i)) & 15
		}
	default:
		binary.LittleEndian.PutUint16(group[at:], uint16(n<<(16-q)))
	}
}

func (q Quantization) scale(group []byte, output int) float32 {
	return math.Float32frombits(uint32(binary.LittleEndian.Uint16(group[q.scaleAt(output):])) << 16)
}

// chooseScale returns the bfloat16 scale for every PanelCols-th element of column.
// That of 12 or 16 bits is a power of two, which leaves all but the smallest bfloat16
// weights of a group exact.
func (q Quantization) chooseScale(column []float32) uint16 {
	if q == Int8 {
		return uint16(math.Float32bits(peak(column, PanelCols)/weightSteps) >> 16)
	}
	var total float32
	for i := 0; i < len(column); i += PanelCols {
		total += max(column[i], -column[i])
	}
	const exponent = 0x7f80
	return uint16(math.Float32bits(max(total, float32(int(2)<<(16-q))*peak(column, PanelCols))/(totalSteps/2))>>16) & exponent
}

func (p Panels) unpackQuantized(out []float32, output int) {
	panel, q := p.Data[output/PanelCols*p.PanelBytes():], p.Quantization
	output %= PanelCols
	for k := range p.K {
		group := panel[k/GroupInputs*q.groupBytes():]
		out[k] = q.scale(group, output) * float32(q.weight(group, output, k%GroupInputs))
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

func (generic) QuantizeWeights(dst, src Panels) {
	if dst.coded() {
		searchPanel(dst, src, nil)
		return
	}
	var wide [groupWeights]float32
	le, q := binary.LittleEndian, dst.Quantization
	for g := range src.K / GroupInputs {
		device.Decode(wide[:], src.DType, src.Data[g*groupWeights*src.DType.Size():])
		group := dst.Data[g*q.groupBytes():][:q.groupBytes()]
		for output := range PanelCols {
			column := wide[lane(src.DType, output):]
			le.PutUint16(group[q.scaleAt(output):], q.chooseScale(column))
			inverse := 1 / q.scale(group, output)
			for k := range GroupInputs {
				q.setWeight(group, output, k, steps(column[k*PanelCols], inverse))
			}
		}
	}
}

func (generic) QuantizeRow(out, x []float32, f RowFormat) {
	if f.coding.Bits != 0 {
		f.coding.quantizeRow(out, x)
		return
	}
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
func accumulateQuantized(out, x Matrix, q Quantization, panel []byte) {
	var weights [GroupInputs]int32
	for g := range len(panel) / q.groupBytes() {
		group := panel[g*q.groupBytes():]
		for output := range PanelCols {
			for k := range weights {
				weights[k] = q.weight(group, output, k)
			}
			for i := range x.Rows {
				words := (*[groupWords]float32)(x.Row(i)[g*groupWords:])
				var dot int32
				for k := 0; k < GroupInputs; k += 2 {
					pair := int32(math.Float32bits(words[k/2]))
					dot += int32(int16(pair))*weights[k] + pair>>16*weights[k+1]
				}
				out.Row(i)[output] += float32(dot) * q.scale(group, output) * words[groupWords-1]
			}
		}
	}
}

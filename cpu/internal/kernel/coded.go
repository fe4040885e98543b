package kernel

import (
	"encoding/binary"
	"iter"
	"math"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Coding is a way to hold a [device.QuantizedWeight], with float16 scales and offsets.
//
// A coded panel is a run of sections. A section has a header, and then one block of
// codes for each [BlockInputs] of its group. The header holds each output's scale, and
// then each one's offset, if there are any. Two groups of 16 share a section and a block.
//
// A block is made of 8 steps. A step has a byte for each of 4
// inputs of output 0, then of output 1, and so on, and holds the code plus 2^(Bits-1).
// [Coding.pieces] says how the steps are squeezed into Bits lines of 64 bytes.
// Codes of 8 bits need no squeezing, and stay signed.
type Coding struct {
	// Bits is from 2 to 6, or 8.
	Bits int
	// Group is the inputs that share a scale: 16, or a multiple of BlockInputs.
	Group   int
	Offsets bool
}

const (
	// BlockInputs is how many inputs are packed together. The last block is padded.
	BlockInputs = 32

	blockSteps, lineBytes = 8, 4 * PanelCols
	blockBytes            = blockSteps * lineBytes
	// halvesBytes is the size of a float16 for each output.
	halvesBytes = 2 * PanelCols
)

// CodingOf returns the coding for q, or false if its groups are no multiple of 16 inputs
// and no whole rows.
func CodingOf(q *device.QuantizedWeight) (Coding, bool) {
	c := Coding{Bits: q.Bits, Group: q.GroupSize, Offsets: q.HasOffsets}
	if c.Bits == 7 {
		c.Bits = 8
	}
	switch {
	case c.Bits < 2 || c.Bits > 8 || c.Group <= 0:
		return Coding{}, false
	case c.Group == q.Cols:
		c.Group = blocks(q.Cols) * BlockInputs
	case c.Group%(BlockInputs/2) != 0:
		return Coding{}, false
	case c.Group%BlockInputs != 0:
		c.Group = BlockInputs / 2
	}
	return c, true
}

func blocks(inputs int) int { return ceilDiv(inputs, BlockInputs) }

// run returns how many inputs go into one integer sum. With bytes for activations, half
// of them add up in 16 bits, which 16 products of a 6-bit code could overflow.
func (c Coding) run() int {
	if c.Group < BlockInputs || c.Bits == 6 {
		return BlockInputs / 2
	}
	return BlockInputs
}

func (c Coding) sectionInputs() int { return max(c.Group, BlockInputs) }

func (c Coding) sections(inputs int) int { return ceilDiv(inputs, c.sectionInputs()) }

// groupHeader returns the size of one group's scales and offsets.
func (c Coding) groupHeader() int {
	if c.Offsets {
		return 2 * halvesBytes
	}
	return halvesBytes
}

func (c Coding) headerBytes() int {
	if c.Group < BlockInputs {
		return 2 * c.groupHeader()
	}
	return c.groupHeader()
}

func (c Coding) sectionBytes() int { return c.headerBytes() + c.sectionInputs()*PanelCols*c.Bits/8 }

// locate returns the offsets in a panel of an input's block, and of its group's scales.
func (c Coding) locate(input int) (block, scales int) {
	section, within := input/c.sectionInputs()*c.sectionBytes(), input%c.sectionInputs()
	return section + c.headerBytes() + within/BlockInputs*c.Bits*lineBytes, section + within/c.Group*c.groupHeader()
}

// piece is width bits of each code of a step, from bit to up. Each byte of a line has them
// from bit from up.
type piece struct{ step, to, line, from, width int }

// pieces yields where a block keeps its codes. The first Bits steps each have the low bits
// of a line, so that one mask unpacks them. The others are cut to fill the high bits, in order.
func (c Coding) pieces() iter.Seq[piece] {
	return func(yield func(piece) bool) {
		spare := 0
		for step := range blockSteps {
			for to := 0; to < c.Bits; {
				p := piece{step: step, line: step, width: c.Bits}
				if step >= c.Bits {
					p.to, p.line, p.from = to, spare/(8-c.Bits), c.Bits+spare%(8-c.Bits)
					p.width = min(c.Bits-to, 8-p.from)
					spare += p.width
				}
				if to += p.width; !yield(p) {
					return
				}
			}
		}
	}
}

const everyByte = 0x0101010101010101

// moveBits copies width bits of each byte of a line, and keeps dst's other bits.
func moveBits(dst *[lineBytes]byte, to int, src *[lineBytes]byte, from, width int) {
	le, mask := binary.LittleEndian, uint64(1<<width-1)*everyByte
	for i := 0; i < lineBytes; i += 8 {
		le.PutUint64(dst[i:i+8], le.Uint64(dst[i:i+8])|le.Uint64(src[i:i+8])>>(from&7)&mask<<(to&7))
	}
}

func line(data []byte, i int) *[lineBytes]byte { return (*[lineBytes]byte)(data[i*lineBytes:]) }

func (c Coding) packBlock(dst []byte, steps *[blockBytes]byte) {
	clear(dst[:c.Bits*lineBytes])
	for p := range c.pieces() {
		moveBits(line(dst, p.line), p.from, line(steps[:], p.step), p.to, p.width)
	}
}

func (c Coding) unpackBlock(src []byte) (steps [blockBytes]byte) {
	for p := range c.pieces() {
		moveBits(line(steps[:], p.step), p.to, line(src, p.line), p.from, p.width)
	}
	return steps
}

// zero returns the byte that stands for a code of zero.
func (c Coding) zero() byte {
	if c.Bits == 8 {
		return 0
	}
	return 1 << (c.Bits - 1)
}

// codeAt returns where an unpacked block has an output's code for one of its inputs.
func codeAt(output, input int) int { return input/4*lineBytes + 4*output + input%4 }

// terms returns the scales and offsets of a group, whose header starts data.
func (c Coding) terms(data []byte) (scales, offsets [PanelCols]float32) {
	device.Decode(scales[:], plugin.Float16, data)
	if c.Offsets {
		device.Decode(offsets[:], plugin.Float16, data[halvesBytes:])
	}
	return scales, offsets
}

func (p Panels) unpackCoded(out []float32, output int) {
	const half = BlockInputs / 2
	panel, c := p.Data[output/PanelCols*p.PanelBytes():], p.Coding
	output %= PanelCols
	var steps [blockBytes]byte
	for from := 0; from < p.K; from += half {
		block, header := c.locate(from)
		if from%BlockInputs == 0 {
			steps = c.unpackBlock(panel[block:])
		}
		scales, offsets := c.terms(panel[header:])
		for k := from; k < min(from+half, p.K); k++ {
			code := int8(steps[codeAt(output, k%BlockInputs)] - c.zero())
			out[k] = float32(float32(code)*scales[output]) + offsets[output]
		}
	}
}

// A row of activations for a coded panel is a run of blocks, kept in 32-bit words. A block
// has its inputs as signed bytes, and then four words for each run:
//
//   - Two int16s from which sums start, to make up for [Coding.zero]. The first is
//     for inputs 0 and 1 of every step, and the second for inputs 2 and 3.
//   - The scale.
//   - The sum of the run's activations, by which offsets are multiplied.
//   - An int32 from which sums start if every code is unsigned.
const integerWords, runWords = BlockInputs / 4, 4

func (c Coding) blockWords() int { return integerWords + BlockInputs/c.run()*runWords }

// half returns the magnitude of the lowest code.
func (c Coding) half() int32 { return 1 << (c.Bits - 1) }

func (c Coding) quantizeRow(out, x []float32) {
	run := c.run()
	for b := range blocks(len(x)) {
		var padded [BlockInputs]float32
		copy(padded[:], x[b*BlockInputs:])
		words := out[b*c.blockWords():][:c.blockWords()]
		for from := 0; from < BlockInputs; from += run {
			var sums [2]int32
			scale := peak(padded[from:from+run], 1) / math.MaxInt8
			inverse := 1 / scale
			for k := from; k < from+run; k += 4 {
				var word uint32
				for i := range 4 {
					n := steps(padded[k+i], inverse)
					word |= uint32(byte(n)) << (8 * i)
					sums[i/2] += n
				}
				words[k/4] = math.Float32frombits(word)
			}
			tail, minus, sum := words[integerWords+from/run*runWords:], -int32(c.zero()), sums[0]+sums[1]
			tail[0] = math.Float32frombits(uint32(uint16(minus*sums[0])) | uint32(minus*sums[1])<<16)
			tail[1], tail[2] = scale, scale*float32(sum)
			tail[3] = math.Float32frombits(uint32(-c.half() * sum))
		}
	}
}

// accumulate adds quantized rows of k inputs times one panel to out.
func (c Coding) accumulate(out, x Matrix, panel []byte, k int) {
	run := c.run()
	for b := range blocks(k) {
		block, _ := c.locate(b * BlockInputs)
		steps := c.unpackBlock(panel[block:])
		var codes [PanelCols][BlockInputs]int32
		for output := range codes {
			for k := range BlockInputs {
				codes[output][k] = int32(int8(steps[codeAt(output, k)] - c.zero()))
			}
		}
		for from := 0; from < BlockInputs; from += run {
			_, header := c.locate(b*BlockInputs + from)
			scales, offsets := c.terms(panel[header:])
			for i := range x.Rows {
				words := x.Row(i)[b*c.blockWords():]
				var inputs [BlockInputs]int32
				for k := from; k < from+run; k++ {
					inputs[k] = int32(int8(math.Float32bits(words[k/4]) >> (k % 4 * 8)))
				}
				tail, sums := words[integerWords+from/run*runWords:], out.Row(i)
				for output := range codes {
					var dot int32
					for k := from; k < from+run; k++ {
						dot += inputs[k] * codes[output][k]
					}
					sums[output] += float32(dot)*scales[output]*tail[1] + offsets[output]*tail[2]
				}
			}
		}
	}
}

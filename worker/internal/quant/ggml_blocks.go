package quant

import (
	"encoding/binary"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// ggmlLayout says how a block holds its codes, and its groups' scales and offsets.
type ggmlLayout struct {
	bits, groupSize int
	hasOffsets      bool
	unpack          func(block []byte, codes []int8, scales, offsets []float32)
}

var ggmlLayouts = map[gguf.Type]ggmlLayout{
	gguf.Q40: {4, 32, false, unpackQ40},
	gguf.Q41: {4, 32, true, unpackQ41},
	gguf.Q50: {5, 32, false, unpackQ50},
	gguf.Q51: {5, 32, true, unpackQ51},
	gguf.Q80: {8, 32, false, unpackQ80},
	gguf.Q2K: {2, 16, true, unpackQ2K},
	gguf.Q3K: {3, 16, false, unpackQ3K},
	gguf.Q4K: {4, 32, true, unpackQ4K},
	gguf.Q5K: {5, 32, true, unpackQ5K},
	gguf.Q6K: {6, 16, false, unpackQ6K},
}

// The legacy types have 32 weights in a block: a scale, perhaps an offset, perhaps each
// code's fifth bit, and then the first 16 codes in low nibbles and the rest in high ones.

func unpackQ40(b []byte, codes []int8, scales, _ []float32) {
	scales[0] = half(b)
	putCodes(codes[:16], plane{b[2:], 0, 4}, plane{})
	putCodes(codes[16:32], plane{b[2:], 4, 4}, plane{})
}

func unpackQ41(b []byte, codes []int8, scales, offsets []float32) {
	unpackQ40(b[2:], codes, offsets, nil)
	scales[0] = half(b)
	offsets[0] = centered(offsets[0], scales[0], 4)
}

func unpackQ50(b []byte, codes []int8, scales, _ []float32) {
	scales[0] = half(b)
	var fifth [32]byte
	for i, bits := range b[2:6] {
		// Byte j keeps bit j, and the addition carries that to the byte's top.
		binary.LittleEndian.PutUint64(fifth[8*i:], uint64(bits)*eachByte&0x8040201008040201+0x7f*eachByte)
	}
	putCodes(codes[:16], plane{b[6:], 0, 4}, plane{fifth[:], 7, 1})
	putCodes(codes[16:32], plane{b[6:], 4, 4}, plane{fifth[16:], 7, 1})
}

func unpackQ51(b []byte, codes []int8, scales, offsets []float32) {
	unpackQ50(b[2:], codes, offsets, nil)
	scales[0] = half(b)
	offsets[0] = centered(offsets[0], scales[0], 5)
}

func unpackQ80(b []byte, codes []int8, scales, _ []float32) {
	scales[0] = half(b)
	for i := 0; i < 32; i += 8 {
		putWord(codes[i:], binary.LittleEndian.Uint64(b[2+i:]))
	}
}

// The K types have 256 weights in a block, in 8 runs of 32. A group's scale and offset are
// small integers times the block's.

func unpackQ2K(b []byte, codes []int8, scales, offsets []float32) {
	scale, minimum := half(b[80:]), half(b[82:])
	for g, both := range b[:16] {
		scales[g] = scale * float32(both&15)
		offsets[g] = centered(-minimum*float32(both>>4), scales[g], 2)
	}
	for run := range uint(8) {
		putCodes(codes[32*run:][:32], plane{b[16+run/4*32:], run % 4 * 2, 2}, plane{})
	}
}

func unpackQ3K(b []byte, codes []int8, scales, _ []float32) {
	scale := half(b[108:])
	for g := range 16 {
		low, high := b[96+g%8]>>(g/8*4)&15, b[104+g%4]>>(g/4*2)&3
		scales[g] = scale * float32(int(low|high<<4)-32)
	}
	for run := range uint(8) {
		putCodes(codes[32*run:][:32], plane{b[32+run/4*32:], run % 4 * 2, 2}, plane{b, run, 1})
	}
}

func unpackQ4K(b []byte, codes []int8, scales, offsets []float32) {
	unpackSixBitScales(b, 4, scales, offsets)
	for run := range uint(8) {
		putCodes(codes[32*run:][:32], plane{b[16+run/2*32:], run % 2 * 4, 4}, plane{})
	}
}

func unpackQ5K(b []byte, codes []int8, scales, offsets []float32) {
	unpackSixBitScales(b, 5, scales, offsets)
	for run := range uint(8) {
		putCodes(codes[32*run:][:32], plane{b[48+run/2*32:], run % 2 * 4, 4}, plane{b[16:], run, 1})
	}
}

// unpackSixBitScales reads the first 16 bytes of Q4_K and Q5_K. The numbers of the last
// four groups have their top two bits above those of the first four.
func unpackSixBitScales(b []byte, bits int, scales, offsets []float32) {
	scale, minimum := half(b), half(b[2:])
	put := func(g int, s, m byte) {
		scales[g] = scale * float32(s)
		offsets[g] = centered(-minimum*float32(m), scales[g], bits)
	}
	for g := range 4 {
		s, m, low := b[4+g], b[8+g], b[12+g]
		put(g, s&63, m&63)
		put(g+4, s>>6<<4|low&15, m>>6<<4|low>>4)
	}
}

func unpackQ6K(b []byte, codes []int8, scales, _ []float32) {
	scale := half(b[208:])
	for g, s := range b[192:208] {
		scales[g] = scale * float32(int8(s))
	}
	for run := range uint(8) {
		putCodes(codes[32*run:][:32], plane{b[run/4*64+run%2*32:], run % 4 / 2 * 4, 4}, plane{b[128+run/4*32:], run % 4 * 2, 2})
	}
}

// centered returns the offset that goes with signed codes, given the one for codes from 0.
// The sum is exact unless one term is hundreds of times the other.
func centered(offset, scale float32, bits int) float32 {
	return offset + scale*float32(int(1)<<(bits-1))
}

func half(b []byte) float32 {
	var x [1]float32
	device.Decode(x[:], plugin.Float16, b[:2])
	return x[0]
}

// plane is some bits of each byte in a run. The zero value has none.
type plane struct {
	bytes       []byte
	shift, bits uint
}

const eachByte = 0x0101010101010101

// putCodes joins each code's low and high bits, and takes off half of their range. It
// works on 8 codes at once.
func putCodes(codes []int8, low, high plane) {
	const signs = 0x80 * eachByte // They keep one byte from borrowing from the next.
	lowMask, highMask := uint64(1<<low.bits-1)*eachByte, uint64(1<<high.bits-1)*eachByte
	middle := uint64(eachByte) << (low.bits + high.bits - 1)
	for i := 0; i < len(codes); i += 8 {
		word := binary.LittleEndian.Uint64(low.bytes[i:]) >> (low.shift & 7) & lowMask
		if high.bits > 0 {
			word |= binary.LittleEndian.Uint64(high.bytes[i:]) >> (high.shift & 7) & highMask << (low.bits & 7)
		}
		putWord(codes[i:], ((word|signs)-middle)^signs)
	}
}

// putWord compiles to one store.
func putWord(codes []int8, word uint64) {
	c := (*[8]int8)(codes)
	c[0], c[1], c[2], c[3] = int8(word), int8(word>>8), int8(word>>16), int8(word>>24)
	c[4], c[5], c[6], c[7] = int8(word>>32), int8(word>>40), int8(word>>48), int8(word>>56)
}

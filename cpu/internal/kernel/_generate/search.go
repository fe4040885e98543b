package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const searchTries, searchStep = 8, 1.0 / 32

// greater makes VCMPPS test whether its second operand exceeds its first.
const greater = 0x1e

// search finds the scales of half a block's outputs. It has an output in each lane.
type search struct {
	// weights holds a cache line for each input: its weights, and then their magnitudes.
	weights         reg.Register
	lowest, highest reg.VecVirtual
}

// code returns the codes of one input.
func (s search) code(k int, inverse reg.VecVirtual) reg.VecVirtual {
	v := YMM()
	VMULPS(at(s.weights, k*cacheLine), inverse, v)
	VMAXPS(s.lowest, v, v)
	VMINPS(s.highest, v, v)
	VROUNDPS(Imm(8), v, v)
	return v
}

// widen fills the weights. It returns the one of the largest magnitude, and the sum of the magnitudes.
func (s search) widen(f format, part int) (extreme, total reg.VecVirtual) {
	src, lowest, magnitude := param("src"), YMM(), fetch(bits("magnitude", math.MaxInt32))
	extreme, total = fetch(constant("least_peak", leastPeak)), YMM()
	zero(lowest)
	zero(total)
	for k := range blockInputs {
		var halves [2]reg.VecVirtual
		halves[0], halves[1] = f.widen(at(src, k*f.stepBytes()), highHalf())
		v := halves[part]
		VMOVUPS(v, at(s.weights, k*cacheLine))
		VMAXPS(v, extreme, extreme)
		VMINPS(v, lowest, lowest)
		VPAND(magnitude, v, v)
		VMOVUPS(v, at(s.weights, k*cacheLine+vectorBytes))
		VADDPS(v, total, total)
	}
	VPAND(lowest, magnitude, magnitude)
	VCMPPS(Imm(greater), extreme, magnitude, magnitude)
	VBLENDVPS(magnitude, lowest, extreme, extreme)
	return extreme, total
}

// bestScale tries multiples of middle as inverses of the scale.
func (s search) bestScale(label string, middle reg.VecVirtual) reg.VecVirtual {
	scale, best, factor, tries := YMM(), YMM(), fetch(constant("first_try", 1-(searchTries/2-1)*searchStep)), GP64()
	zero(scale)
	zero(best)
	MOVQ(U32(searchTries), tries)
	countDown(label, tries, 1, func() {
		inverse, along, norm := YMM(), YMM(), YMM()
		VMULPS(factor, middle, inverse)
		zero(along)
		zero(norm)
		for k := range blockInputs {
			n, weighted := s.code(k, inverse), YMM()
			VMULPS(at(s.weights, k*cacheLine+vectorBytes), n, weighted)
			VMULPS(weighted, n, n)
			VMULPS(at(s.weights, k*cacheLine), weighted, weighted)
			VADDPS(weighted, along, along)
			VADDPS(n, norm, norm)
		}
		fit, better := norm, inverse
		VDIVPS(norm, along, fit)
		VMULPS(fit, along, along)
		VCMPPS(Imm(greater), best, along, better)
		VBLENDVPS(better, along, best, best)
		VBLENDVPS(better, fit, scale, scale)
		VADDPS(constant("search_step", searchStep), factor, factor)
	})
	return scale
}

// searchBlock is a blockSearch of package kernel.
func searchBlock(f format) {
	function("search"+f.name, "func(scales, steps, src *byte, half float32)")
	Attributes(0) // The frame is too large to go without a check of the stack.
	s, half := search{GP64(), YMM(), YMM()}, broadcast("half")
	LEAQ(AllocLocal((blockInputs+1)*cacheLine).Offset(cacheLine), s.weights)
	ANDQ(I8(-cacheLine), s.weights)
	zero(s.lowest)
	VSUBPS(half, s.lowest, s.lowest)
	VSUBPS(constant("one", 1), half, s.highest)
	for part := range 2 {
		middle, total := s.widen(f, part)
		VDIVPS(middle, s.lowest, middle)
		scale := s.bestScale(fmt.Sprint("try", part), middle)
		VSUBPS(total, total, total)
		VADDPS(total, scale, scale)
		VCVTPS2PH(Imm(0), scale, scale.AsX())
		VMOVDQU(scale.AsX(), at(param("scales"), part*vectorBytes/2))
		VCVTPH2PS(scale.AsX(), scale)
		inverse, steps := invert(scale), param("steps")
		for step := range blockSteps {
			word := YMM()
			zero(word)
			for i := range 4 {
				n := s.code(4*step+i, inverse)
				VADDPS(half, n, n)
				VCVTPS2DQ(n, n)
				VPSLLD(Imm(uint64(8*i)), n, n)
				VPOR(n, word, word)
			}
			VMOVDQU(word, at(steps, step*cacheLine+part*vectorBytes))
		}
	}
	leave()
}

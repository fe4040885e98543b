package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const (
	groupInputs                  = 64
	weightSteps, activationSteps = 126, math.MaxInt16
	totalSteps                   = 65000
	leastPeak                    = 0x1p-80
)

// pairStep adds two columns of x times two rows of the quantized panel at w.
func (t tile) pairStep(x matrix, w reg.Register, k int) {
	left, right, src := YMM(), YMM(), at(w, k*t.stepBytes())
	if t.format == i8 {
		VPMOVSXBW(src, left)
		VPMOVSXBW(src.Offset(16), right)
	} else {
		VMOVDQU(src, left)
		VMOVDQU(src.Offset(vectorBytes), right)
	}
	for row, pair := range t.sums {
		factors, products := YMM(), YMM()
		VBROADCASTSS(x.at(row, 4*k), factors)
		VPMADDWD(left, factors, products)
		VPMADDWD(right, factors, factors)
		VPADDD(products, pair[0], pair[0])
		VPADDD(factors, pair[1], pair[1])
	}
}

// eachGroup runs tiles over the parameter k's count of inputs, a panel to each.
// It emits steps(count) for a part of a group, and then end. The registers hold
// one group's integer sums, while the totals wait on the stack.
func eachGroup(tiles []tile, x matrix, streams []reg.Register, count int, steps, end func()) {
	tileBytes, totals := len(tiles[0].sums)*2*vectorBytes, GP64()
	LEAQ(AllocLocal(len(tiles)*tileBytes+vectorBytes).Offset(vectorBytes), totals)
	ANDQ(I8(-vectorBytes), totals)
	total := func(p, row, offset int) Mem { return at(totals, p*tileBytes+row*2*vectorBytes+offset) }
	for p, t := range tiles {
		t.each(func(sum reg.VecVirtual, row, offset int) { VMOVUPS(sum, total(p, row, offset)) })
	}
	k, turns := param("k"), GP64()
	Label("group")
	for _, t := range tiles {
		t.clear()
	}
	MOVQ(U32(groupInputs/2/count), turns)
	Label("turn")
	steps()
	DECQ(turns)
	JNZ(LabelRef("turn"))
	for p, t := range tiles {
		var scales [2]reg.VecVirtual
		scales[0], scales[1] = bf16.widen(at(streams[p], 0), highHalf())
		for row, pair := range t.sums {
			scale := YMM()
			VBROADCASTSS(x.at(row, 0), scale)
			for half, sum := range pair {
				VCVTDQ2PS(sum, sum)
				VMULPS(scales[half], sum, sum)
				VFMADD213PS(total(p, row, half*vectorBytes), scale, sum)
				VMOVUPS(sum, total(p, row, half*vectorBytes))
			}
		}
		ADDQ(Imm(vectorBytes), streams[p])
	}
	x.advance(4)
	end()
	SUBQ(Imm(groupInputs), k)
	JG(LabelRef("group"))
}

// raise replaces v by its magnitudes, and lifts each lane of peak to them. As
// integers, NaNs are the largest magnitudes.
func raise(peak, v reg.VecVirtual) {
	VPAND(bits("magnitude", math.MaxInt32), v, v)
	VPMAXUD(v, peak, peak)
}

func invert(v reg.VecVirtual) reg.VecVirtual {
	inverse := fetch(constant("one", 1))
	VDIVPS(v, inverse, inverse)
	return inverse
}

// narrow stores the lanes of a and then of b as int16s.
func narrow(a, b reg.VecVirtual, dst Mem) {
	VPACKSSDW(b, a, a)
	VPERMQ(Imm(0b11011000), a, a)
	VMOVDQU(a, dst)
}

// quantizeRow quantizes n whole groups of activations.
func quantizeRow() {
	function("quantizeRow", "func(out, x *float32, n int)")
	out, x := param("out"), param("x")
	countDown("group", param("n"), 1, func() {
		scale := fetch(constant("least_peak", leastPeak))
		for i := range groupInputs / lanes {
			raise(scale, fetch(at(x, i*vectorBytes)))
		}
		ymm.reduce(scale, VPMAXUD)
		VDIVPS(constant("activation_steps", activationSteps), scale, scale)
		VMOVSS(scale.AsX(), at(out, 2*groupInputs))
		inverse := invert(scale)
		round := func(i int) reg.VecVirtual {
			v := YMM()
			VMULPS(at(x, i*vectorBytes), inverse, v)
			VCVTPS2DQ(v, v)
			return v
		}
		for i := range groupInputs / lanes / 2 {
			narrow(round(2*i), round(2*i+1), at(out, i*vectorBytes))
		}
		ADDQ(U32(4*groupInputs), x)
		ADDQ(U32(2*groupInputs+4), out)
	})
	leave()
}

// groupScales returns the scales of the group at the parameter src, when it goes from f to q.
func groupScales(f, q format, high Op) (scales [2]reg.VecVirtual) {
	var totals [2]reg.VecVirtual
	for half := range scales {
		scales[half], totals[half] = fetch(constant("least_peak", leastPeak)), YMM()
		zero(totals[half])
	}
	src, n := param("src"), GP64()
	MOVQ(U32(groupInputs), n)
	countDown("peak", n, 1, func() {
		left, right := f.widen(at(src, 0), high)
		for half, v := range []reg.VecVirtual{left, right} {
			raise(scales[half], v)
			if q == i16 {
				VADDPS(v, totals[half], totals[half])
			}
		}
		ADDQ(U32(f.stepBytes()), src)
	})
	for half, scale := range scales {
		if q == i8 {
			VDIVPS(constant("weight_steps", weightSteps), scale, scale)
			VPAND(high, scale, scale)
			continue
		}
		VADDPS(scale, scale, scale)
		VPMAXUD(totals[half], scale, scale)
		VDIVPS(constant("half_total_steps", totalSteps/2), scale, scale)
		VPAND(bits("exponent", 0x7f800000), scale, scale)
	}
	return scales
}

// quantizeGroup quantizes one group of a panel from f to q.
func quantizeGroup(f, q format) {
	function("quantize"+f.name+"To"+q.name, "func(dst, src *byte)")
	high := fetch(highHalf())
	scales := groupScales(f, q, high)
	inverses := [2]reg.VecVirtual{invert(scales[0]), invert(scales[1])}
	dst, src, n := param("dst"), param("src"), GP64()
	round := func(k int) (halves [2]reg.VecVirtual) {
		halves[0], halves[1] = f.widen(at(src, k*f.stepBytes()), high)
		for half, v := range halves {
			VMULPS(inverses[half], v, v)
			VCVTPS2DQ(v, v)
		}
		return halves
	}
	MOVQ(U32(groupInputs), n)
	countDown("pair", n, 2, func() {
		even, odd, width := round(0), round(1), 4*q.size
		for half, v := range even {
			VPAND(bits("low_"+q.name, 1<<width-1), v, v)
			VPSLLD(Imm(uint64(width)), odd[half], odd[half])
			VPOR(odd[half], v, v)
		}
		if q == i8 {
			narrow(even[0], even[1], at(dst, 0))
		} else {
			VMOVDQU(even[0], at(dst, 0))
			VMOVDQU(even[1], at(dst, vectorBytes))
		}
		ADDQ(U32(2*f.stepBytes()), src)
		ADDQ(U32(q.stepBytes()), dst)
	})
	VPSRLD(Imm(16), scales[0], scales[0])
	VPOR(scales[0], scales[1], scales[1])
	VMOVDQU(scales[1], at(dst, 0))
	leave()
}

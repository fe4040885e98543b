package main

import (
	"fmt"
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

func lowNibble() Mem { return bits("low_nibble", 0x000f000f) }

// loadI12 returns half of one of four steps as int16s. line returns a copy of half a line,
// which is only read.
func loadI12(step int, line func(i int) reg.VecVirtual, low Op) reg.VecVirtual {
	v := YMM()
	if step < 3 {
		VPSRAW(Imm(4), line(step), v)
		return v
	}
	VPSLLW(Imm(12), line(0), v)
	VPSRAW(Imm(4), v, v)
	for i := 1; i < 3; i++ {
		nibble := YMM()
		VPAND(low, line(i), nibble)
		if i == 1 {
			VPSLLW(Imm(4), nibble, nibble)
		}
		VPOR(nibble, v, v)
	}
	return v
}

// unpackI12 turns n groups into int16s.
func unpackI12() {
	function("unpackI12", "func(dst, src *byte, n int)")
	dst, src, low := param("dst"), param("src"), fetch(lowNibble())
	const steps = groupInputs / 2
	countDown("group", param("n"), 1, func() {
		for k := 0; k < steps; k += 4 {
			var lines [2][3]reg.VecVirtual
			for i := range 6 {
				lines[i%2][i/2] = fetch(at(src, k*i12.stepBytes()+i*vectorBytes))
			}
			for i := range 8 {
				v := loadI12(i/2, func(line int) reg.VecVirtual { return lines[i%2][line] }, low)
				VMOVDQU(v, at(dst, k*i16.stepBytes()+i*vectorBytes))
			}
		}
		VMOVDQU(fetch(at(src, steps*i12.stepBytes())), at(dst, steps*i16.stepBytes()))
		ADDQ(U32(steps*i12.stepBytes()+vectorBytes), src)
		ADDQ(U32(steps*i16.stepBytes()+vectorBytes), dst)
	})
	leave()
}

// pairStep adds two columns of x times two rows of the quantized panel at w. If it
// is the first, it sets the sums instead.
func (t tile) pairStep(x matrix, w reg.Register, k int, first bool) {
	left, right, src := YMM(), YMM(), at(w, k*t.stepBytes())
	switch t.format {
	case i8:
		VPMOVSXBW(src, left)
		VPMOVSXBW(src.Offset(16), right)
	case i12:
		half := func(offset int) reg.VecVirtual {
			return loadI12(k%4, func(line int) reg.VecVirtual { return fetch(at(w, (k/4*3+line)*cacheLine+offset)) }, lowNibble())
		}
		left, right = half(0), half(vectorBytes)
	default:
		VMOVDQU(src, left)
		VMOVDQU(src.Offset(vectorBytes), right)
	}
	for row, pair := range t.sums {
		factors, products := YMM(), YMM()
		VBROADCASTSS(x.at(row, 4*k), factors)
		if first {
			VPMADDWD(left, factors, pair[0])
			VPMADDWD(right, factors, pair[1])
			continue
		}
		VPMADDWD(left, factors, products)
		VPMADDWD(right, factors, factors)
		VPADDD(products, pair[0], pair[0])
		VPADDD(factors, pair[1], pair[1])
	}
}

// turns returns the body of a group that runs steps, which are count, until it is done.
func turns(tiles []tile, count int, steps func()) func() {
	return func() {
		for _, t := range tiles {
			t.clear()
		}
		left := GP64()
		MOVQ(U32(groupInputs/2/count), left)
		Label("turn")
		steps()
		DECQ(left)
		JNZ(LabelRef("turn"))
	}
}

// prefetcher returns a function that prefetches the next pace bytes from ahead, which are
// parameters. It takes few instructions when many tiles share the work.
func prefetcher(ahead reg.Register) func(label string) {
	limit, pace := clone(ahead), place("pace")
	return func(label string) {
		ADDQ(pace, limit)
		CMPQ(ahead, limit)
		JAE(LabelRef(label + "_done"))
		Label(label)
		PREFETCHT0(at(ahead, 0))
		ADDQ(Imm(cacheLine), ahead)
		CMPQ(ahead, limit)
		JB(LabelRef(label))
		Label(label + "_done")
	}
}

// shared is a tile of int16s for a panel that many tiles read. These do most of a batch's
// work, and so repay the code for a whole group without a loop.
func shared(rows int) {
	function(fmt.Sprint("sharedI16x", rows),
		"func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, ahead *byte, pace int)")
	t := newTile(i16, rows)
	start(nil, t)
	x, w, prefetch := newMatrix("x", rows), param("w"), prefetcher(param("ahead"))
	eachGroup([]tile{t}, x, []reg.Register{w}, func() {
		const steps = groupInputs / 2
		for k := range steps {
			if k%(steps/2) == 0 {
				prefetch(fmt.Sprint("prefetch", k))
			}
			t.pairStep(x, w, k, k == 0)
		}
		x.advance(4 * steps)
		ADDQ(U32(steps*t.stepBytes()), w)
	}, func() {})
	t.store(newMatrix("out", rows))
	leave()
}

// eachGroup runs tiles over the parameter k's count of inputs, a panel to each.
// It emits sum for a group, and then end. The registers hold
// one group's integer sums, while the totals wait on the stack.
func eachGroup(tiles []tile, x matrix, streams []reg.Register, sum, end func()) {
	tileBytes, totals := len(tiles[0].sums)*2*vectorBytes, GP64()
	LEAQ(AllocLocal(len(tiles)*tileBytes+vectorBytes).Offset(vectorBytes), totals)
	ANDQ(I8(-vectorBytes), totals)
	total := func(p, row, offset int) Mem { return at(totals, p*tileBytes+row*2*vectorBytes+offset) }
	for p, t := range tiles {
		t.each(func(sum reg.VecVirtual, row, offset int) { VMOVUPS(sum, total(p, row, offset)) })
	}
	k := param("k")
	Label("group")
	sum()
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
			if q != i8 {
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
		VMULPS(constant("peak_share_"+q.name, map[format]float64{i12: 32, i16: 2}[q]), scale, scale)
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
	// pairs returns a step's two weights in each lane, of that many bits each.
	pairs := func(step, width int) [2]reg.VecVirtual {
		even, odd := round(2*step), round(2*step+1)
		for half, v := range even {
			VPAND(bits(fmt.Sprint("low_", width), 1<<width-1), v, v)
			VPSLLD(Imm(uint64(width)), odd[half], odd[half])
			VPOR(odd[half], v, v)
		}
		return even
	}
	const steps = 4
	MOVQ(U32(groupInputs/2), n)
	countDown("steps", n, steps, func() {
		storeSteps(q, dst, steps, pairs)
		ADDQ(U32(2*steps*f.stepBytes()), src)
		ADDQ(U32(steps*q.stepBytes()), dst)
	})
	VPSRLD(Imm(16), scales[0], scales[0])
	VPOR(scales[0], scales[1], scales[1])
	VMOVDQU(scales[1], at(dst, 0))
	leave()
}

// storeSteps writes some steps of a group at dst. For i12 they must be four.
func storeSteps(q format, dst reg.Register, steps int, pairs func(step, width int) [2]reg.VecVirtual) {
	var last [2]reg.VecVirtual
	if q == i12 {
		steps--
		last = pairs(steps, 16)
	}
	for step := range steps {
		if q == i8 {
			halves := pairs(step, 8)
			narrow(halves[0], halves[1], at(dst, step*vectorBytes))
			continue
		}
		for half, v := range pairs(step, 16) {
			if q == i12 {
				nibble := YMM()
				VPSRLW(Imm(uint64(8-4*step)), last[half], nibble)
				VPAND(lowNibble(), nibble, nibble)
				VPSLLW(Imm(4), v, v)
				VPOR(nibble, v, v)
			}
			VMOVDQU(v, at(dst, step*cacheLine+half*vectorBytes))
		}
	}
}

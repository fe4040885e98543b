package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func elementwise() {
	scale()
	blend()
	mulAdd(ymm)
	addReLU()
	rmsNorm()
	layerNorm(ymm)
	rotate()
	gates(ymm)
	softmax(ymm)
	toFloat16()
}

func scale() {
	function("scale", "func(out, x *float32, n int, a float32)")
	out, x, a := param("out"), param("x"), broadcast("a")
	eachVector("loop", func(c cursor) {
		v := c.load(x)
		VMULPS(a, v, v)
		c.store(v, out)
	})
	leave()
}

func blend() {
	function("blend", "func(out, x, y *float32, n int, a float32)")
	out, x, y, a := param("out"), param("x"), param("y"), broadcast("a")
	eachVector("loop", func(c cursor) {
		v := c.load(x)
		VFMADD231PS(c.load(y), a, v)
		c.store(v, out)
	})
	leave()
}

func mulAdd(w width) {
	function(w.name("mulAdd"), "func(sums, x, y *float32, n int)")
	sums, x, y := param("sums"), param("x"), param("y")
	w.eachBatch("loop", 4, func(batch []cursor) {
		for _, c := range batch {
			v := c.load(sums)
			VFMADD231PS(c.load(x), c.load(y), v)
			c.store(v, sums)
		}
	})
	leave()
}

func addReLU() {
	function("addReLU", "func(sums, x *float32, n int, a float32)")
	sums, x, a, floor := param("sums"), param("x"), broadcast("a"), YMM()
	zero(floor)
	eachVector("loop", func(c cursor) {
		sum, v := c.load(sums), c.load(x)
		VMAXPS(v, floor, v) // The order of the operands keeps a NaN.
		VFMADD231PS(v, a, sum)
		c.store(sum, sums)
	})
	leave()
}

func rmsNorm() {
	function("rmsNorm", "func(out, x, weight *float32, n int, count, eps float32)")
	out, x, weight, factor := param("out"), param("x"), param("weight"), YMM()
	zero(factor)
	eachVector("squares", func(c cursor) {
		v := c.load(x)
		VFMADD231PS(v, v, factor)
	})
	ymm.reduce(factor, VADDPS)
	VDIVPS(broadcast("count"), factor, factor)
	VADDPS(broadcast("eps"), factor, factor)
	VSQRTPS(factor, factor)
	VDIVPS(factor, fetch(constant("one", 1)), factor)
	eachVector("scale", func(c cursor) {
		v := c.load(x)
		VMULPS(factor, v, v)
		VMULPS(c.load(weight), v, v)
		c.store(v, out)
	})
	leave()
}

// layerNorm takes the mean off in two parts, because a float32 would round one that dwarfs the
// deviations. The second is the mean of what the first leaves.
func layerNorm(w width) {
	const chains = 4
	function(w.name("layerNorm"), "func(out, x, weight, bias *float32, n int, count, eps float32)")
	out, x, weight, bias := param("out"), param("x"), param("weight"), param("bias")
	// means returns the means of n sums, to which add adds a vector's terms.
	means := func(label string, n int, add func(c cursor, sums []reg.VecVirtual)) []reg.VecVirtual {
		var sums [chains][]reg.VecVirtual
		for i := range chains * n {
			sums[i/n] = append(sums[i/n], w.vector())
			zero(sums[i/n][i%n])
		}
		w.eachBatch(label, chains, func(batch []cursor) {
			for i, c := range batch {
				add(c, sums[i])
			}
		})
		for i, sum := range sums[0] {
			for _, chain := range sums[1:] {
				VADDPS(chain[i], sum, sum)
			}
			w.reduce(sum, VADDPS)
			VDIVPS(w.broadcast("count"), sum, sum)
		}
		return sums[0]
	}
	rough := means("sum", 1, func(c cursor, sums []reg.VecVirtual) { VADDPS(c.load(x), sums[0], sums[0]) })[0]
	deviation := func(c cursor) reg.VecVirtual {
		v := w.copyOf(c.loadOr(x, rough))
		VSUBPS(rough, v, v)
		return v
	}
	moments := means("squares", 2, func(c cursor, sums []reg.VecVirtual) {
		v := deviation(c)
		VADDPS(v, sums[0], sums[0])
		VFMADD231PS(v, v, sums[1])
	})
	rest, factor := moments[0], moments[1]
	VFNMADD231PS(rest, rest, factor)
	VMAXPS(factor, w.fetch(constant("zero", 0)), factor)
	VADDPS(w.broadcast("eps"), factor, factor)
	VSQRTPS(factor, factor)
	VDIVPS(factor, w.fetch(constant("one", 1)), factor)
	w.eachBatch("scale", 1, func(batch []cursor) {
		c := batch[0]
		v := deviation(c)
		VSUBPS(rest, v, v)
		VMULPS(factor, v, v)
		VFMADD213PS(c.load(bias), c.load(weight), v)
		c.store(v, out)
	})
	leave()
}

func rotate() {
	function("rotate", "func(out, x, table *float32, n int)")
	n := param("n")
	halves := func(name string) (first, second reg.Register) {
		first, second = param(name), GP64()
		LEAQ(Mem{Base: first, Index: n, Scale: 4}, second)
		return first, second
	}
	out1, out2 := halves("out")
	x1, x2 := halves("x")
	cosines, sines := halves("table")
	eachVector("loop", func(c cursor) {
		a, b, cos, sin, v := c.load(x1), c.load(x2), c.load(cosines), c.load(sines), YMM()
		VMULPS(a, cos, v)
		VFNMADD231PS(b, sin, v)
		c.store(v, out1)
		VMULPS(b, cos, v)
		VFMADD231PS(a, sin, v)
		c.store(v, out2)
	})
	leave()
}

func softmax(w width) {
	function(w.name("softmax"), "func(x *float32, n int) (peak, sum float32)")
	x, lowest := param("x"), w.hold(constant("minus_infinity", math.Inf(-1)))
	peak, sum := w.copyOf(lowest), w.vector()
	w.eachBatch("peak", expBatch, func(batch []cursor) {
		highest := w.copyOf(batch[0].loadOr(x, lowest))
		for _, c := range batch[1:] {
			VMAXPS(c.at(x), highest, highest)
		}
		VMAXPS(highest, peak, peak)
	})
	w.reduce(peak, VMAXPS)
	zero(sum)
	expMinus := w.expMinus()
	w.eachBatch("exp", expBatch, func(batch []cursor) {
		var gaps []reg.VecVirtual
		for i, c := range batch {
			gaps = append(gaps, w.vector())
			VSUBPS(c.loadOr(x, lowest), peak, gaps[i])
		}
		expMinus(gaps)
		for i, c := range batch {
			VADDPS(gaps[i], sum, sum)
			c.store(gaps[i], x)
		}
	})
	w.reduce(sum, VADDPS)
	VZEROUPPER()
	Store(peak.AsX(), Return("peak"))
	Store(sum.AsX(), Return("sum"))
	RET()
}

// nearestEven is the rounding mode of a conversion.
const nearestEven = 0

// toFloat16 always writes whole vectors: no instruction masks 16-bit stores.
func toFloat16() {
	function("toFloat16", "func(out *byte, x *float32, n int)")
	out, x := param("out"), param("x")
	eachVector("loop", func(c cursor) {
		v := c.load(x)
		clamp(v, "float16", 65504)
		VCVTPS2PH(Imm(nearestEven), v, Mem{Base: out, Index: c.index, Scale: 2})
	})
	leave()
}

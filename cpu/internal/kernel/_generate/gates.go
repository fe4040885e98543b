package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/reg"
)

// gates writes the kernels that multiply by a sigmoid.
func gates(w width) {
	swiGLU(w)
	glu(w)
	sigmoidGate(w)
	gelu(w)
}

// gated ends a kernel. It sets the parameter out to result, which is given 1 + exp(-logit).
func gated(w width, logit func(c cursor) reg.VecVirtual, result func(c cursor, divisor reg.VecVirtual) reg.VecVirtual) {
	out, expMinus, one := param("out"), w.expMinus(), w.hold(constant("one", 1))
	w.eachBatch("loop", expBatch, func(batch []cursor) {
		var divisors []reg.VecVirtual
		least := w.fetch(constant("exp_min", -88))
		for _, c := range batch {
			v := logit(c)
			VMAXPS(v, least, v) // This order keeps a NaN.
			divisors = append(divisors, v)
		}
		expMinus(divisors)
		for i, c := range batch {
			VADDPS(one, divisors[i], divisors[i])
			c.store(result(c, divisors[i]), out)
		}
	})
	leave()
}

func swiGLU(w width) {
	function(w.name("swiGLU"), "func(out, gate, up *float32, n int)")
	gate, up := param("gate"), param("up")
	gated(w, func(c cursor) reg.VecVirtual { return c.load(gate) }, func(c cursor, divisor reg.VecVirtual) reg.VecVirtual {
		v := c.load(gate)
		VDIVPS(divisor, v, v)
		VMULPS(c.load(up), v, v)
		return v
	})
}

func glu(w width) {
	function(w.name("glu"), "func(out, gate, up *float32, n int, linear, cubic, limit, floor, shift float32)")
	gate, up := param("gate"), param("up")
	cutOff := func(c cursor, base reg.Register) reg.VecVirtual {
		v := c.load(base)
		VMINPS(v, w.broadcast("limit"), v)
		return v
	}
	gated(w, func(c cursor) reg.VecVirtual {
		g, v := cutOff(c, gate), w.broadcast("cubic")
		VMULPS(g, v, v)
		VFMADD213PS(w.broadcast("linear"), g, v)
		VMULPS(g, v, v)
		return v
	}, func(c cursor, divisor reg.VecVirtual) reg.VecVirtual {
		g, u := cutOff(c, gate), cutOff(c, up)
		VMAXPS(u, w.broadcast("floor"), u)
		VADDPS(w.broadcast("shift"), u, u)
		VDIVPS(divisor, g, g)
		VMULPS(u, g, g)
		return g
	})
}

func sigmoidGate(w width) {
	function(w.name("sigmoidGate"), "func(out, gate, x *float32, n int)")
	gate, x := param("gate"), param("x")
	gated(w, func(c cursor) reg.VecVirtual { return c.load(gate) }, func(c cursor, divisor reg.VecVirtual) reg.VecVirtual {
		v := c.load(x)
		VDIVPS(divisor, v, v)
		return v
	})
}

// geluTerms repeats a constant of package kernel.
const geluTerms = 7

// gelu multiplies x by the sigmoid of an odd polynomial of x.
func gelu(w width) {
	function(w.name("gelu"), "func(out, x, terms *float32, n int)")
	x, terms := param("x"), param("terms")
	gated(w, func(c cursor) reg.VecVirtual {
		square, sum := c.load(x), w.splat(at(terms, 4*(geluTerms-1)))
		VMULPS(square, square, square)
		VMINPS(w.fetch(constant("gelu_max", 100)), square, square) // Infinity times a term of zero would be NaN.
		for i := geluTerms - 2; i >= 0; i-- {
			VFMADD213PS(w.splat(at(terms, 4*i)), square, sum)
		}
		VMULPS(c.load(x), sum, sum)
		return sum
	}, func(c cursor, divisor reg.VecVirtual) reg.VecVirtual {
		v := c.load(x)
		VDIVPS(divisor, v, v)
		return v
	})
}

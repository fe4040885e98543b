package main

import (
	"fmt"
	"log"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const lanes = 8

// constants holds the data sections emitted so far, by name.
var constants = map[string]Mem{}

func table(name string, words ...uint32) Mem {
	if _, ok := constants[name]; !ok {
		constants[name] = GLOBL(name, RODATA|NOPTR)
		for i := 0; i < len(words); i += 2 {
			DATA(4*i, U64(uint64(words[i+1])<<32|uint64(words[i])))
		}
	}
	return constants[name]
}

// bits returns a vector in memory with word in every lane.
func bits(name string, word uint32) Mem {
	return table(name, word, word, word, word, word, word, word, word)
}

func constant(name string, value float64) Mem { return bits(name, math.Float32bits(float32(value))) }

func fetch(src Mem) reg.VecVirtual {
	v := YMM()
	VMOVUPS(src, v)
	return v
}

func broadcast(name string) reg.VecVirtual {
	scalar, err := Param(name).Resolve()
	if err != nil {
		log.Fatal(err)
	}
	v := YMM()
	VBROADCASTSS(scalar.Addr, v)
	return v
}

// cursor is a place in an element-wise loop.
type cursor struct {
	index reg.Register
	mask  reg.VecVirtual // The lanes in use, or nil for all.
}

func (c cursor) at(base reg.Register) Mem { return Mem{Base: base, Index: c.index, Scale: 4} }

// load returns a vector of the array at base, with zeros in the unused lanes.
func (c cursor) load(base reg.Register) reg.VecVirtual {
	if c.mask == nil {
		return fetch(c.at(base))
	}
	v := YMM()
	VMASKMOVPS(c.at(base), c.mask, v)
	return v
}

func (c cursor) store(v reg.VecVirtual, base reg.Register) {
	if c.mask == nil {
		VMOVUPS(v, c.at(base))
	} else {
		VMASKMOVPS(v, c.mask, c.at(base))
	}
}

// eachVector emits body over the parameter n's count of elements. The tail runs
// the same arithmetic under a mask, so no result depends on its place.
func eachVector(label string, body func(c cursor)) {
	c, n := cursor{index: GP64()}, param("n")
	XORQ(c.index, c.index)
	countDown(label, n, lanes, func() {
		body(c)
		ADDQ(Imm(lanes), c.index)
	})
	NEGQ(n)
	JZ(LabelRef(label + "_end"))
	const on = math.MaxUint32
	masks := GP64()
	LEAQ(table("tail_masks", on, on, on, on, on, on, on, on, 0, 0, 0, 0, 0, 0, 0, 0), masks)
	c.mask = fetch(Mem{Base: masks, Index: n, Scale: 4, Disp: vectorBytes})
	body(c)
	Label(label + "_end")
}

// reduce combines v's lanes in a fixed order, and leaves the result in each.
func reduce(v reg.VecVirtual, combine func(...Op)) {
	other := YMM()
	VPERM2F128(Imm(1), v, v, other)
	combine(other, v, v)
	for _, order := range []uint64{0b01001110, 0b10110001} {
		VPERMILPS(Imm(order), v, other)
		combine(other, v, v)
	}
}

// clamp bounds v to ±limit. The order of the operands keeps a NaN.
func clamp(v reg.VecVirtual, name string, limit float64) {
	VMAXPS(v, fetch(constant(name+"_min", -limit)), v)
	VMINPS(v, fetch(constant(name+"_max", limit)), v)
}

// exp returns eˣ as 2ⁿ·eʳ with |r| ≤ ln(2)/2, and overwrites x. It gives exactly
// zero from -88 down, and e⁸⁸ from 88 up.
func exp(x reg.VecVirtual) reg.VecVirtual {
	// Few enough bits that a multiple of it is exact.
	const ln2High = 0x1.62ep-1
	// Adding this rounds to a whole number, and leaves it, biased as an
	// exponent, in the low bits.
	round := constant("exp_round", 0x1.8p23+127)

	clamp(x, "exp", 88)
	power, n := fetch(round), YMM()
	VFMADD231PS(constant("log2_e", math.Log2E), x, power)
	VSUBPS(round, power, n)
	VPSLLD(Imm(23), power, power)
	VFNMADD231PS(constant("ln2_high", ln2High), n, x)
	VFNMADD231PS(constant("ln2_low", math.Ln2-ln2High), n, x)

	// Taylor's series to r⁶ is off by 1.7e-7 of the result at most.
	term := func(i int) Mem { return constant(fmt.Sprint("taylor_", i), 1/math.Gamma(float64(i+1))) }
	sum := fetch(term(6))
	for i := 5; i >= 0; i-- {
		VFMADD213PS(term(i), x, sum)
	}
	VMULPS(power, sum, sum)
	return sum
}

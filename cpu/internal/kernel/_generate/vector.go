package main

import (
	"fmt"
	"log"
	"math"
	"slices"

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
	index  reg.Register
	offset int
	mask   reg.VecVirtual // The lanes in use, or nil for all.
}

func (c cursor) at(base reg.Register) Mem {
	return Mem{Base: base, Index: c.index, Scale: 4, Disp: c.offset}
}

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
	eachBatch(label, 1, func(batch []cursor) { body(batch[0]) })
}

// eachBatch is eachVector for a body that takes up to size vectors at once, so
// that it can interleave their long chains of dependent instructions.
func eachBatch(label string, size int, body func(batch []cursor)) {
	c, n := cursor{index: GP64()}, param("n")
	XORQ(c.index, c.index)
	for _, size := range slices.Compact([]int{size, 1}) {
		countDown(fmt.Sprint(label, "_", size), n, size*lanes, func() {
			var batch []cursor
			for i := range size {
				batch = append(batch, cursor{index: c.index, offset: i * vectorBytes})
			}
			body(batch)
			ADDQ(U32(size*lanes), c.index)
		})
	}
	NEGQ(n)
	JZ(LabelRef(label + "_end"))
	const on = math.MaxUint32
	masks := GP64()
	LEAQ(table("tail_masks", on, on, on, on, on, on, on, on, 0, 0, 0, 0, 0, 0, 0, 0), masks)
	c.mask = fetch(Mem{Base: masks, Index: n, Scale: 4, Disp: vectorBytes})
	body([]cursor{c})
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

// expBatch is as many vectors as expMinus has registers for.
const expBatch = 4

// expMinus replaces each x, which must be at least -88, by e⁻ˣ, as 2ⁿ·e⁻ʳ with
// |r| ≤ ln(2)/2. It gives exactly zero from 88 up.
func expMinus(xs []reg.VecVirtual) {
	// Few enough bits that a multiple of it is exact.
	const ln2High = 0x1.62ep-1
	// Adding this rounds to a whole number, and leaves it, biased as an
	// exponent, in the low bits.
	round := constant("exp_round", 0x1.8p23+127)
	// The minimax polynomial for e⁻ʳ is off by 9.2e-8 of the result at most.
	terms := []float64{1, -0.999999707, 0.499991492, -0.166676366, 0.041897976, -0.00829030623}
	term := func(i int) Mem { return constant(fmt.Sprint("exp_term_", i), terms[i]) }

	powers, sums := make([]reg.VecVirtual, len(xs)), make([]reg.VecVirtual, len(xs))
	stage := func(do func(x, power, sum reg.VecVirtual)) {
		for i, x := range xs {
			do(x, powers[i], sums[i])
		}
	}
	limit := fetch(constant("exp_max", 88))
	for i, x := range xs {
		VMINPS(x, limit, x)
		powers[i], sums[i] = YMM(), YMM()
	}
	stage(func(x, power, _ reg.VecVirtual) {
		VMOVUPS(round, power)
		VFNMADD231PS(constant("log2_e", math.Log2E), x, power)
	})
	stage(func(_, power, n reg.VecVirtual) { VSUBPS(round, power, n) })
	stage(func(x, _, n reg.VecVirtual) { VFMADD231PS(constant("ln2_high", ln2High), n, x) })
	stage(func(x, power, n reg.VecVirtual) {
		VFMADD231PS(constant("ln2_low", math.Ln2-ln2High), n, x)
		VPSLLD(Imm(23), power, power)
	})
	stage(func(_, _, sum reg.VecVirtual) { VMOVUPS(term(len(terms)-1), sum) })
	for i := len(terms) - 2; i >= 0; i-- {
		stage(func(x, _, sum reg.VecVirtual) { VFMADD213PS(term(i), x, sum) })
	}
	stage(func(x, power, sum reg.VecVirtual) { VMULPS(power, sum, x) })
}

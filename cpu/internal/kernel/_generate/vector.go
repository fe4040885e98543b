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

// width is the float32s in a vector.
type width int

const ymm, zmm width = lanes, 2 * lanes

// lanes is the float32s in an AVX2 vector.
const lanes = 8

func (w width) vector() reg.VecVirtual {
	if w == zmm {
		return ZMM()
	}
	return YMM()
}

// name returns what a kernel that comes in both widths is called.
func (w width) name(kernel string) string {
	if w == zmm {
		return kernel + "512"
	}
	return kernel
}

// fetch returns a copy of a constant.
func (w width) fetch(src Mem) reg.VecVirtual {
	if w == ymm {
		return fetch(src)
	}
	return w.splat(src)
}

// hold returns a constant as an operand for a loop. Only AVX-512 has the
// registers to keep it in one.
func (w width) hold(src Mem) Op {
	if w == ymm {
		return src
	}
	return w.fetch(src)
}

// copyOf returns a register of its own with the value of src.
func (w width) copyOf(src Op) reg.VecVirtual {
	v := w.vector()
	VMOVUPS(src, v)
	return v
}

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

func fetch(src Mem) reg.VecVirtual { return ymm.copyOf(src) }

func broadcast(name string) reg.VecVirtual { return ymm.broadcast(name) }

// broadcast returns a parameter in every lane.
func (w width) broadcast(name string) reg.VecVirtual { return w.splat(place(name)) }

// place returns where a parameter lies.
func place(name string) Mem {
	scalar, err := Param(name).Resolve()
	if err != nil {
		log.Fatal(err)
	}
	return scalar.Addr
}

// splat returns the float32 at src in every lane.
func (w width) splat(src Mem) reg.VecVirtual {
	v := w.vector()
	VBROADCASTSS(src, v)
	return v
}

// cursor is a place in an element-wise loop.
type cursor struct {
	width
	index  reg.Register
	offset int
	mask   reg.Register // The lanes in use, or nil for all.
}

func (c cursor) at(base reg.Register) Mem {
	return Mem{Base: base, Index: c.index, Scale: 4, Disp: c.offset}
}

// load returns a vector of the array at base, with zeros in the unused lanes.
func (c cursor) load(base reg.Register) reg.VecVirtual {
	v := c.vector()
	switch {
	case c.mask == nil:
		VMOVUPS(c.at(base), v)
	case c.width == zmm:
		VMOVUPS_Z(c.at(base), c.mask, v)
	default:
		VMASKMOVPS(c.at(base), c.mask, v)
	}
	return v
}

// loadOr is load with those of rest in the unused lanes.
func (c cursor) loadOr(base reg.Register, rest Op) Op {
	if c.mask == nil {
		return c.at(base)
	}
	v := c.load(base)
	if c.width == zmm {
		VBLENDMPS(v, rest, c.mask, v)
	} else {
		VBLENDVPS(c.mask, v, c.copyOf(rest), v)
	}
	return v
}

func (c cursor) store(v reg.VecVirtual, base reg.Register) {
	switch {
	case c.mask == nil:
		VMOVUPS(v, c.at(base))
	case c.width == zmm:
		VMOVUPS(v, c.mask, c.at(base))
	default:
		VMASKMOVPS(v, c.mask, c.at(base))
	}
}

// eachVector emits body over the parameter n's count of elements. The tail runs
// the same arithmetic under a mask, so no result depends on its place.
func eachVector(label string, body func(c cursor)) {
	ymm.eachBatch(label, 1, func(batch []cursor) { body(batch[0]) })
}

// eachBatch is eachVector for a body that takes up to size vectors at once, so
// that it can interleave their long chains of dependent instructions.
func (w width) eachBatch(label string, size int, body func(batch []cursor)) {
	c, n := cursor{width: w, index: GP64()}, param("n")
	XORQ(c.index, c.index)
	for _, size := range slices.Compact([]int{size, 1}) {
		countDown(fmt.Sprint(label, "_", size), n, size*int(w), func() {
			var batch []cursor
			for i := range size {
				batch = append(batch, cursor{width: w, index: c.index, offset: 4 * i * int(w)})
			}
			body(batch)
			ADDQ(U32(size*int(w)), c.index)
		})
	}
	NEGQ(n)
	JZ(LabelRef(label + "_end"))
	c.mask = w.tailMask(n)
	body([]cursor{c})
	Label(label + "_end")
}

// tailMask selects the first -n lanes. It may change n.
func (w width) tailMask(n reg.Register) reg.Register {
	const on = math.MaxUint32
	masks := GP64()
	if w == ymm {
		LEAQ(table("tail_masks", on, on, on, on, on, on, on, on, 0, 0, 0, 0, 0, 0, 0, 0), masks)
		return fetch(Mem{Base: masks, Index: n, Scale: 4, Disp: vectorBytes})
	}
	mask := K()
	NEGQ(n)
	XORQ(masks, masks)
	BTSQ(n, masks)
	DECQ(masks)
	KMOVQ(masks, mask)
	return mask
}

// reduce combines v's lanes in a fixed order, and leaves the result in each.
func (w width) reduce(v reg.VecVirtual, combine func(...Op)) {
	orders, other := []uint64{0b01001110, 0b10110001}, w.vector()
	if w == zmm {
		for _, order := range orders {
			VSHUFF32X4(Imm(order), v, v, other)
			combine(other, v, v)
		}
	} else {
		VPERM2F128(Imm(1), v, v, other)
		combine(other, v, v)
	}
	for _, order := range orders {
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

// expMinus returns a function that replaces each x, which must be at least -88,
// by e⁻ˣ, as 2ⁿ·e⁻ʳ with |r| ≤ ln(2)/2. It gives exactly zero from 88 up.
func (w width) expMinus() func(xs []reg.VecVirtual) {
	// Few enough bits that a multiple of it is exact.
	const ln2High = 0x1.62ep-1
	hold := func(name string, value float64) Op { return w.hold(constant(name, value)) }
	// Adding this rounds to a whole number, and leaves it, biased as an
	// exponent, in the low bits.
	round := hold("exp_round", 0x1.8p23+127)
	largest, log2E := hold("exp_max", 88), hold("log2_e", math.Log2E)
	high, low := hold("ln2_high", ln2High), hold("ln2_low", math.Ln2-ln2High)
	// The minimax polynomial for e⁻ʳ is off by 9.2e-8 of the result at most.
	var terms []Op
	for i, term := range []float64{1, -0.999999707, 0.499991492, -0.166676366, 0.041897976, -0.00829030623} {
		terms = append(terms, hold(fmt.Sprint("exp_term_", i), term))
	}

	return func(xs []reg.VecVirtual) {
		powers, sums := make([]reg.VecVirtual, len(xs)), make([]reg.VecVirtual, len(xs))
		stage := func(do func(x, power, sum reg.VecVirtual)) {
			for i, x := range xs {
				do(x, powers[i], sums[i])
			}
		}
		limit := w.copyOf(largest)
		for i, x := range xs {
			VMINPS(x, limit, x)
			powers[i], sums[i] = w.vector(), w.vector()
		}
		stage(func(x, power, _ reg.VecVirtual) {
			VMOVUPS(round, power)
			VFNMADD231PS(log2E, x, power)
		})
		stage(func(_, power, n reg.VecVirtual) { VSUBPS(round, power, n) })
		stage(func(x, _, n reg.VecVirtual) { VFMADD231PS(high, n, x) })
		stage(func(x, power, n reg.VecVirtual) {
			VFMADD231PS(low, n, x)
			VPSLLD(Imm(23), power, power)
		})
		stage(func(_, _, sum reg.VecVirtual) { VMOVUPS(terms[len(terms)-1], sum) })
		for i := len(terms) - 2; i >= 0; i-- {
			stage(func(x, _, sum reg.VecVirtual) { VFMADD213PS(terms[i], x, sum) })
		}
		stage(func(x, power, sum reg.VecVirtual) { VMULPS(power, sum, x) })
	}
}

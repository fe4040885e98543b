package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// delta moves two vectors' width of a state on by one token: one panel with AVX2, and
// two neighbouring panels with AVX-512. It does a row at a time, and no sum crosses lanes.
func delta(w width, f format) {
	function(w.name("delta")+f.name,
		"func(out, recalled *float32, dst, src *byte, query, key, next, value *float32, n int, decay, beta float32)")
	var writes, outs, recalls [2]reg.VecVirtual
	decay, recalled, value := w.broadcast("decay"), param("recalled"), param("value")
	for i := range writes {
		writes[i], outs[i], recalls[i] = w.copyOf(at(value, 4*i*int(w))), w.vector(), w.vector()
		VFNMADD231PS(at(recalled, 4*i*int(w)), decay, writes[i])
		VMULPS(w.broadcast("beta"), writes[i], writes[i])
		zero(outs[i])
		zero(recalls[i])
	}
	n, row, dst, src := param("n"), GP64(), param("dst"), param("src")
	query, key, next := param("query"), param("key"), param("next")
	factor := func(base reg.Register) reg.VecVirtual { return w.splat(Mem{Base: base, Index: row, Scale: 4}) }
	addTo := func(sums, rows [2]reg.VecVirtual, by reg.VecVirtual) {
		for i := range sums {
			VFMADD231PS(rows[i], by, sums[i])
		}
	}
	state := newStateRows(w, f, n)
	XORQ(row, row)
	Label("row")
	updated, k := [2]reg.VecVirtual{w.vector(), w.vector()}, factor(key)
	for i := range updated {
		VMULPS(writes[i], k, updated[i])
	}
	addTo(updated, state.load(src), decay)
	addTo(outs, updated, factor(query))
	addTo(recalls, state.store(updated, dst), factor(next))
	ADDQ(U32(f.stepBytes()), src)
	ADDQ(U32(f.stepBytes()), dst)
	INCQ(row)
	CMPQ(row, n)
	JL(LabelRef("row"))
	out := param("out")
	for i := range outs {
		VMOVUPS(recalls[i], at(recalled, 4*i*int(w)))
		VMOVUPS(outs[i], at(out, 4*i*int(w)))
	}
	leave()
}

// stateRows moves a row of a state between memory and two vectors.
type stateRows struct {
	width
	format
	// gap is the size of a panel, if each vector has its own. The format is then f32.
	gap reg.Register
}

func newStateRows(w width, f format, rows reg.Register) stateRows {
	s := stateRows{width: w, format: f}
	if w == zmm {
		s.gap = GP64()
		IMUL3Q(U32(f.stepBytes()), rows, s.gap)
	}
	return s
}

// second returns the place of the second vector.
func (s stateRows) second(base reg.Register) Mem {
	if s.gap != nil {
		return Mem{Base: base, Index: s.gap, Scale: 1}
	}
	return at(base, s.stepBytes()/2)
}

func (s stateRows) load(base reg.Register) (row [2]reg.VecVirtual) {
	if s.format == f32 {
		return [2]reg.VecVirtual{s.copyOf(at(base, 0)), s.copyOf(s.second(base))}
	}
	row[0], row[1] = s.widen(at(base, 0), highHalf())
	return row
}

// store rounds to the nearest even, and returns what the memory then holds. It may change row.
func (s stateRows) store(row [2]reg.VecVirtual, base reg.Register) [2]reg.VecVirtual {
	places := [2]Mem{at(base, 0), s.second(base)}
	for i, v := range row {
		switch s.format {
		case f32:
			VMOVUPS(v, places[i])
		case f16:
			narrow := XMM()
			clamp(v, "float16", 65504)
			VCVTPS2PH(Imm(nearestEven), v, narrow)
			VMOVDQU(narrow, places[i])
			VCVTPH2PS(narrow, v)
		case bf16:
			odd := YMM()
			VPSRLD(Imm(16), v, odd)
			VPAND(bits("lowest_bit", 1), odd, odd)
			VPADDD(bits("below_half", 0x7fff), v, v)
			VPADDD(odd, v, v)
			VPAND(highHalf(), v, v)
		}
	}
	if s.format == bf16 {
		pairs := YMM()
		VPSRLD(Imm(16), row[0], pairs)
		VPOR(row[1], pairs, pairs)
		VMOVDQU(pairs, places[0])
	}
	return row
}

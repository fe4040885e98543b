package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func probes() {
	features()
	scan()
	burn()
}

func features() {
	function("features", "func() (ecx uint32)")
	MOVL(U32(1), reg.EAX)
	XORL(reg.ECX, reg.ECX)
	CPUID()
	Store(reg.ECX, Return("ecx"))
	RET()
}

// scan reads streams of n bytes that lie end to end, a line from each in turn. It prefetches
// that many bytes ahead in each.
func scan() {
	function("scan", "func(data *byte, streams, n, ahead int) (nonzero bool)")
	data, gap, ahead, seen := param("data"), param("n"), param("ahead"), YMM()
	zero(seen)
	countDown("line", param("n"), cacheLine, func() {
		p := clone(data)
		countDown("stream", param("streams"), 1, func() {
			PREFETCHT0(Mem{Base: p, Index: ahead, Scale: 1})
			v := fetch(at(p, 0))
			VPOR(at(p, vectorBytes), v, v)
			VPOR(v, seen, seen)
			ADDQ(gap, p)
		})
		ADDQ(Imm(cacheLine), data)
	})
	found := GP8()
	VPTEST(seen, seen)
	SETNE(found)
	Store(found, Return("nonzero"))
	leave()
}

// burn runs n rounds of a full tile's FMAs, without loads.
func burn() {
	function("burn", "func(n int)")
	t, one := newTile(f32, tileRows), fetch(constant("one", 1))
	t.clear()
	countDown("round", param("n"), 1, func() {
		t.each(func(sum reg.VecVirtual, _, _ int) { VFMADD231PS(one, one, sum) })
	})
	leave()
}

// burn512 is burn for AVX-512.
func burn512() {
	function("burn512", "func(n int)")
	b, one := newBlock(f32, blockRows, blockPanels), zmm.fetch(constant("one", 1))
	b.clear()
	countDown("round", param("n"), 1, func() {
		b.each(func(sum reg.VecVirtual, _, _ int) { VFMADD231PS(one, one, sum) })
	})
	leave()
}

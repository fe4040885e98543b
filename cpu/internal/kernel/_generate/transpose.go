package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// transpose16 turns 16 rows of 16-bit elements into a panel, 8 elements of each at a
// time. The lower halves of the vectors hold the first 8 rows, and the upper ones the
// rest. Three rounds of interleaving transpose each half.
func transpose16() {
	const side = panelCols / 2
	function("transpose16", "func(dst, data *byte, offsets *int, k int)")
	dst, data, offsets := param("dst"), param("data"), param("offsets")
	row := func(i int) Mem {
		offset := GP64()
		MOVQ(at(offsets, 8*i), offset)
		return Mem{Base: data, Index: offset, Scale: 1}
	}
	countDown("square", param("k"), side, func() {
		var rows [side]reg.VecVirtual
		for i := range rows {
			rows[i] = YMM()
			VBROADCASTI128(row(i), rows[i])
			VINSERTI128(Imm(1), row(side+i), rows[i], rows[i])
		}
		for range 3 {
			before := rows
			for i := range side / 2 {
				rows[2*i], rows[2*i+1] = YMM(), YMM()
				VPUNPCKLWD(before[i+side/2], before[i], rows[2*i])
				VPUNPCKHWD(before[i+side/2], before[i], rows[2*i+1])
			}
		}
		for i, v := range rows {
			VMOVDQU(v, at(dst, i*vectorBytes))
		}
		ADDQ(U32(2*side), data)
		ADDQ(U32(side*vectorBytes), dst)
	})
	leave()
}

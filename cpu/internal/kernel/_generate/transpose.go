package main

import (
	"fmt"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// transpose turns 16 rows of elements of that many bytes into a panel whose rows are stride bytes
// apart. Each half of a vector holds a row of a square, and rounds of interleaving transpose both squares at once.
func transpose(size int) {
	side, low, high := vectorBytes/2/size, VPUNPCKLWD, VPUNPCKHWD
	if size == 4 {
		low, high = VPUNPCKLDQ, VPUNPCKHDQ
	}
	function(fmt.Sprint("transpose", 8*size), "func(dst *byte, stride int, data *byte, offsets *int, k int)")
	dst, stride, data, offsets := param("dst"), param("stride"), param("data"), param("offsets")
	row := func(i int) Mem {
		offset := GP64()
		MOVQ(at(offsets, 8*i), offset)
		return Mem{Base: data, Index: offset, Scale: 1}
	}
	countDown("square", param("k"), side, func() {
		out := strided(dst, stride, side)
		for top := 0; top < panelCols; top += 2 * side {
			rows := make([]reg.VecVirtual, side)
			for i := range rows {
				rows[i] = YMM()
				VBROADCASTI128(row(top+i), rows[i])
				VINSERTI128(Imm(1), row(top+side+i), rows[i], rows[i])
			}
			for done := 1; done < side; done *= 2 {
				before := slices.Clone(rows)
				for i := range side / 2 {
					rows[2*i], rows[2*i+1] = YMM(), YMM()
					low(before[i+side/2], before[i], rows[2*i])
					high(before[i+side/2], before[i], rows[2*i+1])
				}
			}
			for i, v := range rows {
				VMOVDQU(v, out.at(i, top*size))
			}
		}
		ADDQ(U32(side*size), data)
		LEAQ(Mem{Base: dst, Index: stride, Scale: uint8(side)}, dst)
	})
	leave()
}

package main

import "fmt"

// transpose turns 16 rows of elements of that many bytes into a panel whose rows are stride bytes
// apart, in squares that are a vector wide. Rounds of interleaving transpose a square,
// from one set of registers to the other.
func (a *assembler) transpose(size int) {
	const data, offsets, row = x0, x0 + 1, x0 + 2
	side, arrangement := vectorBytes/size, map[int]string{2: "H8", 4: "S4"}[size]
	a.function(fmt.Sprint("transpose", 8*size), "(dst *byte, stride int, data *byte, offsets *int, k int)", 0)
	a.param("dst", out)
	a.param("stride", outStride)
	a.param("data", data)
	a.param("offsets", offsets)
	a.param("k", count)
	a.countDown("square", count, side, func() {
		for top := 0; top < panelCols; top += side {
			from, to := 0, side
			for i := range side {
				a.emit("MOVD %d(%s), %s", 8*(top+i), offsets, row)
				a.emit("ADD %s, %s", data, row)
				a.emit("FMOVQ (%s), F%d", row, from+i)
			}
			for done := 1; done < side; done *= 2 {
				for i := range side {
					a.emit("VZIP%d V%d.%s, V%d.%[3]s, V%[5]d.%[3]s", 1+i%2, from+i/2+side/2, arrangement, from+i/2, to+i)
				}
				from, to = to, from
			}
			a.emit("MOVD %s, %s", out, row)
			for i := range side {
				a.emit("FMOVQ F%d, %d(%s)", from+i, top*size, row)
				a.emit("ADD %s, %s", outStride, row)
			}
		}
		a.emit("ADD $%d, %s", vectorBytes, data)
		a.emit("MOVD %s, %s", row, out)
	})
	a.emit("RET")
}

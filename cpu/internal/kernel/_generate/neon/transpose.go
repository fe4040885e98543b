package main

// transpose16 turns 16 rows of 16-bit elements into a panel, in squares of 8 by 8.
// Three rounds of interleaving transpose a square, from one set of registers to the other.
func (a *assembler) transpose16() {
	const side = panelCols / 2
	const data, offsets, row = x0, x0 + 1, x0 + 2
	a.function("transpose16", "(dst, data *byte, offsets *int, k int)", 0)
	a.param("dst", out)
	a.param("data", data)
	a.param("offsets", offsets)
	a.param("k", count)
	a.countDown("square", count, side, func() {
		for half := range 2 {
			var from, to vec = 0, side
			for i := range side {
				a.emit("MOVD %d(%s), %s", 8*(half*side+i), offsets, row)
				a.emit("ADD %s, %s", data, row)
				a.emit("FMOVQ (%s), F%d", row, from+vec(i))
			}
			for range 3 {
				for i := range vec(side / 2) {
					a.emit("VZIP1 V%d.H8, V%d.H8, V%d.H8", from+i+side/2, from+i, to+2*i)
					a.emit("VZIP2 V%d.H8, V%d.H8, V%d.H8", from+i+side/2, from+i, to+2*i+1)
				}
				from, to = to, from
			}
			for i := range side {
				a.emit("FMOVQ F%d, %d(%s)", from+vec(i), (2*i+half)*vectorBytes, out)
			}
		}
		a.emit("ADD $%d, %s", vectorBytes, data)
		a.emit("ADD $%d, %s", 2*side*vectorBytes, out)
	})
	a.emit("RET")
}

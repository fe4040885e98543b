package main

// The vector registers of a delta kernel, beside a tile's factors and weights. Each of
// the first four is the first of rowVectors.
const (
	updated, writes, outs, recalls vec = 8, 12, 16, 20
	decay, lowest, highest         vec = 24, 25, 26
	lowestBit, belowHalf           vec = 27, 28
)

// delta moves one panel of a state on by one token. It does a row at a time, and no sum
// crosses lanes.
func (a *assembler) delta(f format) {
	const query, key, next, src, dst = x0, x0 + 1, x0 + 2, w0, w0 + 1
	a.function("delta"+f.name,
		"(out, recalled *float32, dst, src *byte, query, key, next, value *float32, n int, decay, beta float32)", 0)
	t := tile{assembler: a, format: f}
	transfer := func(do func(vec, int, gpr, int), first vec, name string) {
		a.param(name, out)
		do(first, rowVectors, out, 0)
	}
	factor := func(base gpr) vec {
		a.emit("VLD1R.P 4(%s), [V%d.S4]", base, factor0)
		return factor0
	}
	addTo := func(sums, row, by vec) {
		for i := range vec(rowVectors) {
			a.encode(fmlaOne, sums+i, row+i, by)
		}
	}
	t.prepareNarrow()
	a.broadcast("decay", decay)
	a.broadcast("beta", factor0)
	transfer(a.load, writes, "value")
	transfer(a.load, recalls, "recalled")
	for i := range vec(rowVectors) {
		a.emit("VFMLS V%d.S4, V%d.S4, V%d.S4", decay, recalls+i, writes+i)
		a.encode(fmul, writes+i, writes+i, factor0)
		a.zero(outs + i)
		a.zero(recalls + i)
	}
	a.param("query", query)
	a.param("key", key)
	a.param("next", next)
	a.param("src", src)
	a.param("dst", dst)
	a.param("n", count)
	a.countDown("row", count, 1, func() {
		k := factor(key)
		for i := range vec(rowVectors) {
			a.encode(fmul, updated+i, writes+i, k)
		}
		t.widen(f, src, 0)
		addTo(updated, weight0, decay)
		addTo(outs, updated, factor(query))
		addTo(recalls, t.narrow(updated, dst), factor(next))
		a.emit("ADD $%d, %s", f.stepBytes, src)
		a.emit("ADD $%d, %s", f.stepBytes, dst)
	})
	transfer(a.store, recalls, "recalled")
	transfer(a.store, outs, "out")
	a.emit("RET")
}

func (t tile) prepareNarrow() {
	switch t.format {
	case f16:
		t.constant(lowest, -65504)
		t.constant(highest, 65504)
	case bf16:
		t.splat(highHalf, 0xffff0000)
		t.splat(lowestBit, 1)
		t.splat(belowHalf, 0x7fff)
	}
}

// narrow stores a row of a panel, rounded to the nearest even, and returns the
// registers with what the memory then holds. It may change row.
func (t tile) narrow(row vec, dst gpr) vec {
	if t.format == f32 {
		t.store(row, rowVectors, dst, 0)
		return row
	}
	const packed = weight0
	for i := range vec(rowVectors) {
		if v := row + i; t.format == f16 {
			t.encode(fmax, v, v, lowest)
			t.encode(fmin, v, v, highest)
			t.encode([]opcode{fcvtn, fcvtn2}[i%2], packed+i/2, v)
		} else {
			t.emit("VUSHR $16, V%d.S4, V%d.S4", v, spare)
			t.emit("VAND V%d.B16, V%d.B16, V%[2]d.B16", lowestBit, spare)
			t.emit("VADD V%d.S4, V%d.S4, V%[2]d.S4", belowHalf, v)
			t.emit("VADD V%d.S4, V%d.S4, V%[2]d.S4", spare, v)
		}
	}
	if t.format == bf16 {
		for i := range vec(2) {
			t.move(packed+i, row+2+i)
			t.emit("VSRI $16, V%d.S4, V%d.S4", row+i, packed+i)
		}
	}
	t.store(packed, 2, dst, 0)
	t.widen(t.format, dst, 0)
	return weight0
}

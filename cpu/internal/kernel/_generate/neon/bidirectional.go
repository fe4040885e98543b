package main

import "fmt"

// bidirectional writes the kernels of Attend, in which each query is a column of a panel. They
// take one panel at a time, and are otherwise as those for x86-64.
func (a *assembler) bidirectional() {
	a.keyProduct()
	a.valueProduct()
	a.columnSoftmax()
}

// eachProduct emits a kernel for every number of rows. body leaves the sums that go to out.
func (a *assembler) eachProduct(name, more string, body func(label string, t tile)) {
	a.function(name, "(out *float32, outGap int, x *float32, xStride, rows int, w *float32, wGap, panels, k int"+more+")", 0)
	a.param("out", out)
	a.param("x", x0)
	a.param("xStride", gap)
	a.emit("LSL $2, %s", gap)
	a.param("w", w0)
	a.param("k", count)
	a.param("rows", left)
	for rows := tileRows; rows > 0; rows-- {
		label := fmt.Sprint("rows", rows)
		a.emit("CMP $%d, %s", rows, left)
		a.emit("BNE not_%s", label)
		body(label, tile{a, f32, rows, 1})
		a.store(sum0, rows*rowVectors, out, 0)
		a.label("not_" + label)
	}
	a.emit("RET")
}

// productStep adds the next row of the panel, times the factor that load gives each row.
func (t tile) productStep(load func(row int, factor vec)) {
	t.load(weight0, rowVectors, w0, 0)
	t.emit("ADD $%d, %s", rowBytes, w0)
	for row := range t.rows {
		factor := factor0 + vec(row%2)
		load(row, factor)
		for i := range vec(rowVectors) {
			t.encode(fmlaOne, t.sums(0, row)+i, weight0+i, factor)
		}
	}
}

func (a *assembler) keyProduct() {
	a.eachProduct("keyProduct", "", func(label string, t tile) {
		t.clear()
		for row := range gpr(t.rows - 1) {
			a.emit("ADD %s, %s, %s", gap, x0+row, x0+row+1)
		}
		a.countDown(label, count, 1, func() {
			t.productStep(func(row int, factor vec) { a.emit("FMOVS.P 4(%s), F%d", x0+gpr(row), factor) })
		})
	})
}

func (a *assembler) valueProduct() {
	a.eachProduct("valueProduct", ", factors, ahead *float32, aheadStride int", func(label string, t tile) {
		a.param("factors", temp)
		a.param("ahead", ahead)
		a.param("aheadStride", pace)
		a.load(weight0, rowVectors, temp, 0)
		a.load(sum0, t.rows*rowVectors, out, 0)
		for i := range vec(t.rows * rowVectors) {
			a.encode(fmul, sum0+i, sum0+i, weight0+i%rowVectors)
		}
		a.countDown(label, count, 1, func() {
			a.emit("PRFM (%s), PLDL2KEEP", ahead)
			t.productStep(func(row int, factor vec) { a.emit("FMOVS %d(%s), F%d", 4*row, x0, factor) })
			a.emit("ADD %s, %s", gap, x0)
			a.emit("ADD %s<<2, %s", pace, ahead)
		})
	})
}

func (a *assembler) columnSoftmax() {
	const row, peak, total vec = 0, rowVectors, 2 * rowVectors
	const peaks, totals, factors = x0 + 1, x0 + 2, x0 + 3
	a.function("columnSoftmax", "(x *float32, n int, peaks, totals, factors *float32)", 0)
	for i, name := range []string{"peaks", "totals", "factors"} {
		a.param(name, peaks+gpr(i))
	}
	combine := func(op opcode, dst, src vec) {
		for i := range vec(rowVectors) {
			a.encode(op, dst+i, dst+i, src+i)
		}
	}
	eachRow := func(label string, body func()) {
		a.param("x", x0)
		a.param("n", count)
		a.countDown(label, count, 1, func() {
			body()
			a.emit("ADD $%d, %s", rowBytes, x0)
		})
	}
	weigh := func(dst, src gpr) {
		a.load(row, rowVectors, src, 0)
		combine(fsub, row, peak)
		for i := range vec(rowVectors) {
			a.exp(row + i)
		}
		a.store(row, rowVectors, dst, 0)
	}
	a.prepareExp()
	a.load(peak, rowVectors, peaks, 0)
	a.load(total, rowVectors, totals, 0)
	eachRow("peak", func() {
		a.load(row, rowVectors, x0, 0)
		combine(fmax, peak, row)
	})
	weigh(factors, peaks)
	combine(fmul, total, row)
	eachRow("exp", func() {
		weigh(x0, x0)
		combine(fadd, total, row)
	})
	a.store(peak, rowVectors, peaks, 0)
	a.store(total, rowVectors, totals, 0)
	a.emit("RET")
}

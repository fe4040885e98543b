package main

import "fmt"

// These repeat constants of package kernel.
const (
	panelCols   = 16
	tileRows    = 6
	groupInputs = 64
)

const (
	cacheLine   = 64
	vectorBytes = 16
	// rowVectors hold one row's sums against a panel, which take rowBytes.
	rowVectors, rowBytes = 4, 4 * panelCols
	// unroll is the steps along k in one turn of a tile's loop.
	unroll = 4
	// streamAhead is how many bytes early a stream is prefetched.
	streamAhead = 512
)

// The general registers. x0 is the first of one per row, and w0 of one per panel.
const (
	x0, w0                             gpr = 0, 6
	out, outStride, count, turns, temp gpr = 9, 10, 11, 12, 13
	ahead, gap, pace, totals           gpr = 14, 15, 19, 20
	base, pageList, aheadList, left    gpr = 21, 22, 23, 24
)

// The vector registers. There are two factors, four weights and 24 sums.
const factor0, weight0, spare, highHalf, sum0 vec = 0, 2, 6, 7, 8

// format is a type of panel, with the size of its elements for one step.
type format struct {
	name      string
	stepBytes int
}

var (
	bf16 = format{"BF16", 2 * panelCols}
	f16  = format{"F16", 2 * panelCols}
	f32  = format{"F32", 4 * panelCols}
	// A step through a quantized panel covers a pair of inputs.
	i8  = format{"I8", 2 * panelCols}
	i16 = format{"I16", 4 * panelCols}
)

func (f format) quantized() bool { return f != bf16 && f != f16 && f != f32 }

// tile holds the sums of some rows against some panels. Every kernel that
// multiplies is built from its step, so each sum is one chain in k order
// whatever the tile's shape.
type tile struct {
	*assembler
	format
	rows, panels int
}

// newTile starts a kernel whose parameters begin with out and x.
func (a *assembler) newTile(kind string, f format, rows, panels int, params string) tile {
	locals := 0
	if f.quantized() {
		locals = rows * panels * rowBytes
	}
	a.function(fmt.Sprintf("%s%sx%d", kind, f.name, rows), "(out *float32, outStride int, x *float32, xStride int, "+params+")", locals)
	if f == bf16 || f.quantized() {
		a.splat(highHalf, 0xffff0000)
	}
	a.param("out", out)
	a.param("outStride", outStride)
	return tile{a, f, rows, panels}
}

func (t tile) sums(panel, row int) vec { return sum0 + vec((panel*t.rows+row)*rowVectors) }

func (t tile) clear() {
	for v := sum0; v < t.sums(t.panels, 0); v++ {
		t.zero(v)
	}
}

// rewind points at the start of each row of x.
func (t tile) rewind() {
	t.param("x", x0)
	t.param("xStride", temp)
	for row := 1; row < t.rows; row++ {
		t.emit("ADD %s<<2, %s, %s", temp, x0+gpr(row-1), x0+gpr(row))
	}
}

// transfer loads or stores one panel's sums at out.
func (t tile) transfer(panel int, do func(first vec, n int, base gpr, offset int)) {
	t.emit("MOVD %s, %s", out, temp)
	for row := range t.rows {
		do(t.sums(panel, row), rowVectors, temp, 0)
		t.emit("ADD %s<<2, %s", outStride, temp)
	}
}

// widen loads one step of a panel into the weights: as float32s, or if it is
// quantized as int16s, two registers for each input.
func (t tile) widen(f format, w gpr, offset int) {
	if f == f32 {
		t.load(weight0, 4, w, offset)
		return
	}
	if f == i16 {
		for half := range vec(2) {
			even, odd := weight0+half, weight0+2+half
			t.emit("FLDPQ %d(%s), (F%d, F%d)", offset+2*vectorBytes*int(half), w, odd, spare)
			t.emit("VUZP1 V%d.H8, V%d.H8, V%d.H8", spare, odd, even)
			t.emit("VUZP2 V%d.H8, V%d.H8, V%[2]d.H8", spare, odd)
		}
		return
	}
	t.load(weight0+2, 2, w, offset)
	for half := range vec(2) {
		low, loaded := weight0+half, weight0+2+half
		switch f {
		case bf16:
			t.emit("VSHL $16, V%d.S4, V%d.S4", loaded, low)
			t.emit("VAND V%d.B16, V%d.B16, V%[2]d.B16", highHalf, loaded)
		case f16:
			t.encode(fcvtl, weight0+2*half, loaded)
			t.encode(fcvtl2, weight0+2*half+1, loaded)
		case i8:
			t.emit("VSHL $8, V%d.H8, V%d.H8", loaded, low)
			t.encode(sshr8, low, low)
			t.encode(sshr8, loaded, loaded)
		}
	}
}

// factor loads word k of a row of x.
func (t tile) factor(row, k int) vec {
	v := factor0 + vec(row%2)
	t.emit("FMOVS %d(%s), F%d", 4*k, x0+gpr(row), v)
	return v
}

// step adds word k of each row of x times step k of a panel.
func (t tile) step(panel, k int) {
	t.widen(t.format, w0+gpr(panel), k*t.stepBytes)
	for row := range t.rows {
		factor, sums := t.factor(row, k), t.sums(panel, row)
		if !t.quantized() {
			for i := range vec(rowVectors) {
				t.encode(fmlaOne, sums+i, weight0+i, factor)
			}
			continue
		}
		for input := range 2 {
			for i := range rowVectors {
				t.encode(smlal(i%2, input), sums+vec(i), weight0+vec(2*input+i/2), factor)
			}
		}
	}
}

func (t tile) advance(xBytes, wBytes int) {
	for row := range gpr(t.rows) {
		t.emit("ADD $%d, %s", xBytes, x0+row)
	}
	for panel := range gpr(t.panels) {
		t.emit("ADD $%d, %s", wBytes, w0+panel)
	}
}

// steps returns a loop body of n steps. It calls prefetch once for each cache
// line of each panel.
func (t tile) steps(n int, prefetch func(panel, line int)) func() {
	return func() {
		for k := range n {
			for panel := range t.panels {
				if n > 1 && k*t.stepBytes%cacheLine == 0 {
					prefetch(panel, k*t.stepBytes/cacheLine)
				}
				t.step(panel, k)
			}
		}
		t.advance(4*n, n*t.stepBytes)
	}
}

// run goes through as many inputs as the register count holds.
func (t tile) run(prefetch func(panel, line int)) {
	if t.quantized() {
		t.runGroups(prefetch)
		return
	}
	t.countDown("unrolled", count, unroll, t.steps(unroll, prefetch))
	t.countDown("single", count, 1, t.steps(1, prefetch))
}

// runGroups keeps one group's integer sums in the registers, while the totals
// wait on the stack.
func (t tile) runGroups(prefetch func(panel, line int)) {
	const total = spare
	vectors := t.panels * t.rows * rowVectors
	t.emit("MOVD $totals-%d(SP), %s", vectors*vectorBytes, totals)
	t.store(sum0, vectors, totals, 0)
	t.label("group")
	t.clear()
	t.emit("MOVD $%d, %s", groupInputs/2, turns)
	t.countDown("turn", turns, unroll, t.steps(unroll, prefetch))
	for panel := range t.panels {
		t.widen(bf16, w0+gpr(panel), 0)
		for row := range t.rows {
			scale := t.factor(row, 0)
			for i := range vec(rowVectors) {
				sum := t.sums(panel, row) + i
				offset := int(sum-sum0) * vectorBytes
				t.encode(scvtf, sum, sum)
				t.encode(fmul, sum, sum, weight0+i)
				t.emit("FMOVQ %d(%s), F%d", offset, totals, total)
				t.encode(fmlaOne, total, sum, scale)
				t.emit("FMOVQ F%d, %d(%s)", total, offset, totals)
			}
		}
	}
	t.advance(4, bf16.stepBytes)
	t.emit("SUBS $%d, %s", groupInputs, count)
	t.emit("BGT group")
	t.load(sum0, vectors, totals, 0)
}

// start sets each panel's sums to its part of the parameter bias, gap panels
// after the last, or to zero if that is nil.
func (t tile) start() {
	t.rewind()
	t.clear()
	t.param("bias", temp)
	t.emit("CBZ %s, started", temp)
	for panel := range t.panels {
		if panel > 0 {
			t.emit("ADD %s<<6, %s", gap, temp)
		}
		for row := range t.rows {
			t.load(t.sums(panel, row), rowVectors, temp, 0)
		}
	}
	t.label("started")
}

func (a *assembler) matmul(f format, rows int) {
	t := a.newTile("matmul", f, rows, 1, "w *byte, k int, bias *float32, ahead, gap, pace int")
	a.param("w", w0)
	a.param("ahead", ahead)
	a.param("gap", gap)
	a.param("pace", pace)
	a.emit("ADD %s, %s", w0, ahead)
	t.start()
	t.param("k", count)
	t.run(func(_, line int) {
		if line%2 == 0 {
			a.emit("PRFM (%s), PLDL1KEEP", ahead)
			return
		}
		a.emit("ADD %s, %s, %s", gap, ahead, temp)
		a.emit("PRFM (%s), PLDL1KEEP", temp)
		a.emit("ADD %s, %s", pace, ahead)
	})
	t.transfer(0, a.store)
	a.emit("RET")
}

// wide multiplies a few rows by several panels at once, each gap panels of size
// bytes after the last.
func (a *assembler) wide(f format, rows, panels int) {
	t := a.newTile("wide", f, rows, panels, "w *byte, k int, bias *float32, gap, size int")
	a.param("w", w0)
	a.param("gap", gap)
	a.param("size", temp)
	a.emit("MUL %s, %s", gap, temp)
	for panel := range gpr(panels - 1) {
		a.emit("ADD %s, %s, %s", temp, w0+panel, w0+panel+1)
	}
	t.start()
	t.param("k", count)
	t.run(func(panel, line int) { a.emit("PRFM %d(%s), PLDL1KEEP", streamAhead+line*cacheLine, w0+gpr(panel)) })
	for panel := range panels {
		t.transfer(panel, a.store)
		a.emit("ADD %s<<6, %s", gap, out)
	}
	a.emit("RET")
}

// newPagedTile starts a kernel that reads a list of pages.
func (a *assembler) newPagedTile(kind string, f format, rows int, params string) tile {
	t := a.newTile(kind, f, rows, 1, "base *byte, pages, ahead *int, "+params)
	a.param("base", base)
	a.param("pages", pageList)
	a.param("ahead", aheadList)
	return t
}

// runPage takes an entry off each list, and runs through one page while it
// prefetches the other.
func (t tile) runPage() {
	for _, r := range [][2]gpr{{pageList, w0}, {aheadList, ahead}} {
		t.emit("MOVD.P 8(%s), %s", r[0], r[1])
		t.emit("ADD %s, %s", base, r[1])
	}
	t.run(func(int, int) {
		t.emit("PRFM (%s), PLDL1KEEP", ahead)
		t.emit("ADD $%d, %s", cacheLine, ahead)
	})
}

func (a *assembler) scores(f format, rows int) {
	t := a.newPagedTile("scores", f, rows, "n, k int")
	a.param("n", left)
	a.countDown("page", left, 1, func() {
		t.clear()
		t.rewind()
		a.param("k", count)
		t.runPage()
		t.transfer(0, a.store)
		a.emit("ADD $%d, %s", rowBytes, out)
	})
	a.emit("RET")
}

func (a *assembler) values(f format, rows int) {
	t := a.newPagedTile("values", f, rows, "k int")
	a.param("k", left)
	t.rewind()
	t.transfer(0, a.load)
	a.label("page")
	a.emit("MOVD $%d, %s", panelCols, count)
	a.emit("CMP %s, %s", count, left)
	a.emit("CSEL LT, %s, %s, %[2]s", left, count)
	t.runPage()
	a.emit("SUBS $%d, %s", panelCols, left)
	a.emit("BGT page")
	t.transfer(0, a.store)
	a.emit("RET")
}

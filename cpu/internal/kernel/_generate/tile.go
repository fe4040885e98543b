package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const (
	panelCols = 16
	tileRows  = 6
)

const (
	cacheLine   = 64
	vectorBytes = 32
	// streamAhead is how many bytes early a stream is prefetched. Further ahead
	// is slower: it leaves less to the hardware's prefetcher.
	streamAhead = 512
)

// format is a type of panel element.
type format struct {
	name string
	size int
}

var (
	bf16 = format{"BF16", 2}
	f16  = format{"F16", 2}
	f32  = format{"F32", 4}
	// The element of a quantized panel is a pair of weights.
	i8  = format{"I8", 2}
	i12 = format{"I12", 3}
	i16 = format{"I16", 4}
)

func (f format) quantized() bool { return f == i8 || f == i12 || f == i16 }

// unit returns the fewest steps along k that fill whole cache lines, and those lines.
func (f format) unit() (steps, lines int) {
	if f == i12 {
		return 4, 3
	}
	return cacheLine / f.stepBytes(), 1
}

// stepBytes is the size of a panel's elements for one k.
func (f format) stepBytes() int { return panelCols * f.size }

// highHalf selects the upper bfloat16 of each lane.
func highHalf() Mem { return bits("high_half", 0xffff0000) }

// widen loads a panel's elements for one k as float32s. high is [highHalf].
func (f format) widen(src Mem, high Op) (left, right reg.VecVirtual) {
	left, right = YMM(), YMM()
	switch f {
	case bf16:
		VMOVDQU(src, right)
		VPSLLD(Imm(16), right, left)
		VPAND(high, right, right)
	case f16:
		VCVTPH2PS(src, left)
		VCVTPH2PS(src.Offset(16), right)
	case f32:
		VMOVUPS(src, left)
		VMOVUPS(src.Offset(vectorBytes), right)
	}
	return left, right
}

// matrix addresses rows with a register for their stride, and one for every third.
type matrix struct {
	bases  []reg.Register
	stride reg.Register
}

// newMatrix reads the parameters name and nameStride; the latter counts elements.
func newMatrix(name string, rows int) matrix {
	base := param(name)
	if rows == 1 {
		return strided(base, nil, rows)
	}
	stride := param(name + "Stride")
	SHLQ(Imm(2), stride)
	return strided(base, stride, rows)
}

// strided addresses rows that lie stride bytes apart.
func strided(base, stride reg.Register, rows int) matrix {
	m := matrix{bases: []reg.Register{base}, stride: stride}
	for i := range (rows - 1) / 3 {
		third := GP64()
		LEAQ(Mem{Base: m.bases[i], Index: m.stride, Scale: 2}, third)
		ADDQ(m.stride, third)
		m.bases = append(m.bases, third)
	}
	return m
}

func (m matrix) at(row, offset int) Mem {
	mem := at(m.bases[row/3], offset)
	if row%3 > 0 {
		mem.Index, mem.Scale = m.stride, uint8(row%3)
	}
	return mem
}

func (m matrix) advance(bytes int) { m.move(U32(bytes)) }

func (m matrix) move(bytes Op) {
	for _, base := range m.bases {
		ADDQ(bytes, base)
	}
}

func (m matrix) clone() matrix {
	c := matrix{stride: m.stride}
	for _, base := range m.bases {
		c.bases = append(c.bases, clone(base))
	}
	return c
}

// tile holds the sums of some rows against one panel. Every kernel that
// multiplies is built from its step, so each sum is one FMA chain in k order
// whatever the tile's shape.
type tile struct {
	format
	sums [][2]reg.VecVirtual
	high reg.VecVirtual
}

func newTile(f format, rows int) tile {
	t := tile{format: f}
	for range rows {
		t.sums = append(t.sums, [2]reg.VecVirtual{YMM(), YMM()})
	}
	if f == bf16 {
		t.high = fetch(highHalf())
	}
	return t
}

// sibling returns a tile of the same shape with sums of its own.
func (t tile) sibling() tile {
	t.sums = newTile(f32, len(t.sums)).sums
	return t
}

func (t tile) each(do func(sum reg.VecVirtual, row, offset int)) {
	for row, pair := range t.sums {
		for half, sum := range pair {
			do(sum, row, half*vectorBytes)
		}
	}
}

func (t tile) clear() { t.each(func(sum reg.VecVirtual, _, _ int) { zero(sum) }) }

func (t tile) store(out matrix) {
	t.each(func(sum reg.VecVirtual, row, offset int) { VMOVUPS(sum, out.at(row, offset)) })
}

// step adds column k of x times row k of the panel at w.
func (t tile) step(x matrix, w reg.Register, k int) {
	if t.quantized() {
		t.pairStep(x, w, k, false)
		return
	}
	left, right := t.widen(at(w, k*t.stepBytes()), t.high)
	for row, pair := range t.sums {
		factor := YMM()
		VBROADCASTSS(x.at(row, 4*k), factor)
		VFMADD231PS(left, factor, pair[0])
		VFMADD231PS(right, factor, pair[1])
	}
}

// unroll returns the steps along k in one turn of the loop. Full tiles do most of
// the work, and every instruction counts when a core runs two threads.
func (t tile) unroll() int {
	if len(t.sums) == tileRows || t.format == i12 {
		return 8
	}
	return 4
}

// steps returns a loop body of count steps, which moves x and w past them. It
// calls prefetch once for each cache line of the panel.
func (t tile) steps(x matrix, w reg.Register, count int, prefetch func(line int)) func() {
	return func() {
		for k := range count {
			if line := (k*t.stepBytes() + cacheLine - 1) / cacheLine; count > 1 && line*cacheLine < (k+1)*t.stepBytes() {
				prefetch(line)
			}
			t.step(x, w, k)
		}
		x.advance(4 * count)
		ADDQ(U32(count*t.stepBytes()), w)
	}
}

// run emits n steps.
func (t tile) run(x matrix, w, n reg.Register, prefetch func(line int)) {
	countDown("unrolled", n, t.unroll(), t.steps(x, w, t.unroll(), prefetch))
	countDown("single", n, 1, t.steps(x, w, 1, prefetch))
}

// start sets the sums of each tile to its part of the parameter bias, gap bytes
// after the last, or to zero if that is nil.
func start(gap reg.Register, tiles ...tile) {
	for _, t := range tiles {
		t.clear()
	}
	bias := param("bias")
	TESTQ(bias, bias)
	JZ(LabelRef("started"))
	for i, t := range tiles {
		if i > 0 {
			ADDQ(gap, bias)
		}
		t.each(func(sum reg.VecVirtual, _, offset int) { VMOVUPS(at(bias, offset), sum) })
	}
	Label("started")
}

func matmul(f format, rows int) {
	function(fmt.Sprintf("matmul%sx%d", f.name, rows),
		"func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, ahead, gap, pace int)")
	t := newTile(f, rows)
	start(nil, t)
	x, w, ahead, gap, pace := newMatrix("x", rows), param("w"), param("ahead"), param("gap"), param("pace")
	ADDQ(w, ahead)
	prefetch := func(line int) {
		if line%2 == 0 {
			PREFETCHT0(at(ahead, 0))
		} else {
			PREFETCHT0(Mem{Base: ahead, Index: gap, Scale: 1})
			ADDQ(pace, ahead)
		}
	}
	if f.quantized() {
		eachGroup([]tile{t}, x, []reg.Register{w}, turns([]tile{t}, t.unroll(), t.steps(x, w, t.unroll(), prefetch)), func() {
			// The scales are a quarter of two cache lines.
			quarter := clone(pace)
			SHRQ(Imm(2), quarter)
			ADDQ(quarter, ahead)
		})
	} else {
		t.run(x, w, param("k"), prefetch)
	}
	t.store(newMatrix("out", rows))
	leave()
}

// wide multiplies a few rows by several panels at once, each gap panels after
// of size bytes after the last. Such rows wait for memory, which one core reads much faster as
// several streams.
func wide(f format, rows, panels int) {
	function(fmt.Sprintf("wide%sx%d", f.name, rows),
		"func(out *float32, outStride int, x *float32, xStride int, w *byte, k int, bias *float32, gap, size int)")
	tiles, streams, gap, size := []tile{newTile(f, rows)}, []reg.Register{param("w")}, param("gap"), param("size")
	IMULQ(gap, size)
	IMUL3Q(U32(4*panelCols), gap, gap)
	for i := 1; i < panels; i++ {
		tiles, streams = append(tiles, tiles[0].sibling()), append(streams, clone(streams[i-1]))
		ADDQ(size, streams[i])
	}
	start(gap, tiles...)
	x := newMatrix("x", rows)
	perLine, lines := f.unit()
	steps := func(count int) func() {
		return func() {
			for p, w := range streams {
				for line := range lines {
					PREFETCHT0(at(w, streamAhead+line*cacheLine))
				}
				for i := range count {
					tiles[p].step(x, w, i)
				}
				ADDQ(U32(count*f.stepBytes()), w)
			}
			x.advance(4 * count)
		}
	}
	if f.quantized() {
		eachGroup(tiles, x, streams, turns(tiles, perLine, steps(perLine)), func() {})
	} else {
		k := param("k")
		countDown("line", k, perLine, steps(perLine))
		if perLine > 1 {
			countDown("single", k, 1, steps(1))
		}
	}
	out := newMatrix("out", rows)
	for _, t := range tiles {
		t.store(out)
		ADDQ(gap, out.bases[0])
	}
	leave()
}

// nextPage takes an entry off each list, and returns the two addresses.
func nextPage(pages, ahead reg.Register) (w, later reg.Register) {
	take := func(list reg.Register) reg.Register {
		address := param("base")
		ADDQ(at(list, 0), address)
		ADDQ(Imm(8), list)
		return address
	}
	return take(pages), take(ahead)
}

// pageRows returns how many of the rows that are left lie in the next page of values.
func pageRows(left reg.Register) reg.Register {
	n := GP64()
	MOVQ(U32(panelCols), n)
	CMPQ(left, n)
	CMOVQLT(left, n)
	return n
}

// runPage emits n steps through a page, and prefetches as much from later.
func (t tile) runPage(x matrix, w, later, n reg.Register) {
	turn := t.unroll() * t.stepBytes()
	t.run(x, w, n, func(line int) {
		PREFETCHT0(at(later, line*cacheLine))
		if (line+1)*cacheLine == turn {
			ADDQ(U32(turn), later)
		}
	})
}

func scores(f format, rows int) {
	function(fmt.Sprintf("scores%sx%d", f.name, rows),
		"func(out *float32, outStride int, x *float32, xStride int, base *byte, pages, ahead *int, n, k int)")
	t := newTile(f, rows)
	out, x := newMatrix("out", rows), newMatrix("x", rows)
	pages, ahead := param("pages"), param("ahead")
	countDown("page", param("n"), 1, func() {
		t.clear()
		w, later := nextPage(pages, ahead)
		t.runPage(x.clone(), w, later, param("k"))
		t.store(out)
		out.advance(4 * panelCols)
	})
	leave()
}

func values(f format, rows int) {
	function(fmt.Sprintf("values%sx%d", f.name, rows),
		"func(out *float32, outStride int, x *float32, xStride int, base *byte, pages, ahead *int, k int)")
	t := newTile(f, rows)
	out, x := newMatrix("out", rows), newMatrix("x", rows)
	pages, ahead, left := param("pages"), param("ahead"), param("k")
	t.each(func(sum reg.VecVirtual, row, offset int) { VMOVUPS(out.at(row, offset), sum) })
	// Full tiles, and the three rows that decoding often has, repay the code for a
	// whole page without a loop.
	if f == f16 && rows%3 == 0 {
		countDown("whole", left, panelCols, func() {
			w, later := nextPage(pages, ahead)
			t.steps(x, w, panelCols, func(line int) { PREFETCHT0(at(later, line*cacheLine)) })()
		})
	}
	TESTQ(left, left)
	JZ(LabelRef("summed"))
	Label("page")
	w, later := nextPage(pages, ahead)
	t.runPage(x, w, later, pageRows(left))
	SUBQ(Imm(panelCols), left)
	JG(LabelRef("page"))
	Label("summed")
	t.store(out)
	leave()
}

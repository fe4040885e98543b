package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const (
	blockRows, blockPanels = 8, 3
	attentionPanels        = 4
)

// block is AVX-512's tile: the sums of some rows against several panels, each of
// which is one vector wide. Each sum is one chain in k order, whatever the shape.
type block struct {
	format
	sums  [][]reg.VecVirtual // By row, then by panel.
	order reg.VecVirtual     // From [bfloat16Order].
}

func newBlock(f format, rows, panels int) block {
	b := block{format: f, sums: make([][]reg.VecVirtual, rows)}
	for row := range rows {
		for range panels {
			b.sums[row] = append(b.sums[row], ZMM())
		}
	}
	if f == bf16 {
		b.order = bfloat16Order()
	}
	return b
}

// bfloat16Order returns the byte shuffle that widens the lower bfloat16 of each
// word in one half of a vector, and the upper one in the other.
func bfloat16Order() reg.VecVirtual {
	const zeros = 0x8080
	var words []uint32
	for lane := range uint32(zmm) {
		first := lane%4*4 + lane/lanes*2
		words = append(words, (first+1)<<24|first<<16|zeros)
	}
	return zmm.copyOf(table("bfloat16_order", words...))
}

// widen512 loads a panel's elements for one k as float32s.
func (f format) widen512(src Mem, order reg.VecVirtual) reg.VecVirtual {
	v := ZMM()
	switch f {
	case bf16:
		VBROADCASTI64X4(src, v)
		VPSHUFB(order, v, v)
	case f16:
		VCVTPH2PS(src, v)
	case f32:
		VMOVUPS(src, v)
	}
	return v
}

func (b block) each(do func(sum reg.VecVirtual, row, panel int)) {
	for row, sums := range b.sums {
		for panel, sum := range sums {
			do(sum, row, panel)
		}
	}
}

func (b block) clear() { b.each(func(sum reg.VecVirtual, _, _ int) { zero(sum) }) }

// eachOutput calls do with each sum's place in the parameter out.
func (b block) eachOutput(do func(sum reg.VecVirtual, place Mem)) {
	out := newMatrix("out", len(b.sums))
	b.each(func(sum reg.VecVirtual, row, panel int) { do(sum, out.at(row, panel*cacheLine)) })
}

func (b block) store() {
	b.eachOutput(func(sum reg.VecVirtual, place Mem) { VMOVUPS(sum, place) })
}

// source is where a block finds its panels.
type source struct {
	// at returns an address in a panel, and ahead one to prefetch for it.
	at, ahead func(panel, offset int) Mem
	// advance moves both past that many bytes of each panel.
	advance func(bytes int)
}

// steps returns a loop body of count steps along k, which moves x and w past them.
func (b block) steps(x matrix, w source, count int) func() {
	return func() {
		for k := range count {
			offset := k * b.stepBytes()
			var weights []reg.VecVirtual
			for panel := range b.sums[0] {
				if offset%cacheLine == 0 {
					PREFETCHT0(w.ahead(panel, offset))
				}
				weights = append(weights, b.widen512(w.at(panel, offset), b.order))
			}
			for row, sums := range b.sums {
				if len(sums) == 1 {
					VFMADD231PS_BCST(x.at(row, 4*k), weights[0], sums[0])
					continue
				}
				factor := ZMM()
				VBROADCASTSS(x.at(row, 4*k), factor)
				for panel, sum := range sums {
					VFMADD231PS(weights[panel], factor, sum)
				}
			}
		}
		x.advance(4 * count)
		w.advance(count * b.stepBytes())
	}
}

// lineSteps is the steps along k in a cache line of a panel.
func (f format) lineSteps() int { return cacheLine / f.stepBytes() }

// run emits n steps.
func (b block) run(prefix string, x matrix, w source, n reg.Register) {
	countDown(prefix+"line", n, b.lineSteps(), b.steps(x, w, b.lineSteps()))
	if b.lineSteps() > 1 {
		countDown(prefix+"single", n, 1, b.steps(x, w, 1))
	}
}

// eachBlock emits body for every shape, and runs that of the parameters rows and panels.
func eachBlock(f format, rows int, panels []int, body func(prefix string, b block)) {
	choose("", "panels", panels, func(prefix string, panels int) {
		choose(prefix, "rows", upTo(rows), func(prefix string, rows int) {
			body(prefix, newBlock(f, rows, panels))
			leave()
		})
	})
}

// start sets the sums to their parts of the parameter bias, or to zero if that is nil.
func (b block) start(prefix string) {
	b.clear()
	bias := param("bias")
	TESTQ(bias, bias)
	JZ(LabelRef(prefix + "started"))
	b.each(func(sum reg.VecVirtual, _, panel int) { VMOVUPS(at(bias, panel*cacheLine), sum) })
	Label(prefix + "started")
}

// matmul512 multiplies by neighbouring panels of size bytes. For each cache line
// that it reads, it prefetches from ahead and moves that on by pace bytes.
func matmul512(f format) {
	function("matmul512"+f.name, "func(out *float32, outStride int, x *float32, xStride, rows int, "+
		"w *byte, k int, bias *float32, panels, size int, ahead *byte, pace int)")
	eachBlock(f, blockRows, upTo(blockPanels), func(prefix string, b block) {
		// The output is seldom in this core's cache, and the next task waits for its stores.
		b.eachOutput(func(_ reg.VecVirtual, place Mem) { PREFETCHT0(place) })
		b.start(prefix)
		b.run(prefix, newMatrix("x", len(b.sums)), b.neighbours(), param("k"))
		b.store()
	})
}

// neighbours returns the panels of matmul512.
func (b block) neighbours() source {
	n := len(b.sums[0])
	panels, ahead := strided(param("w"), param("size"), n), strided(param("ahead"), param("pace"), n)
	return source{at: panels.at, ahead: ahead.at, advance: func(bytes int) {
		panels.advance(bytes)
		if bytes == cacheLine {
			for range n {
				ahead.move(ahead.stride)
			}
		}
	}}
}

// scores512 multiplies by the first pages of a list, side by side.
func scores512(f format) {
	function("scores512"+f.name,
		"func(out *float32, outStride int, x *float32, xStride, rows int, base *byte, pages, ahead *int, panels, k int)")
	eachBlock(f, tileRows, []int{1, 2, attentionPanels}, func(prefix string, b block) {
		var panels, later []reg.Register
		pages, ahead, index := param("pages"), param("ahead"), GP64()
		for range b.sums[0] {
			w, next := nextPage(pages, ahead)
			panels, later = append(panels, w), append(later, next)
		}
		in := func(bases []reg.Register) func(panel, offset int) Mem {
			return func(panel, offset int) Mem { return Mem{Base: bases[panel], Index: index, Scale: 1, Disp: offset} }
		}
		XORQ(index, index)
		b.clear()
		w := source{at: in(panels), ahead: in(later), advance: func(bytes int) { ADDQ(U32(bytes), index) }}
		x, n := newMatrix("x", len(b.sums)), param("k")
		if len(panels) == 1 { // A step has too little arithmetic to hide the loop's own instructions.
			countDown(prefix+"unrolled", n, 8, b.steps(x, w, 8))
		}
		b.run(prefix, x, w, n)
		b.store()
	})
}

// values512 multiplies by neighbouring panels of each page in turn.
func values512(f format) {
	function("values512"+f.name,
		"func(out *float32, outStride int, x *float32, xStride, rows int, base *byte, pages, ahead *int, panels, k int)")
	eachBlock(f, tileRows, []int{1, 2, attentionPanels}, func(prefix string, b block) {
		b.eachOutput(func(sum reg.VecVirtual, place Mem) { VMOVUPS(place, sum) })
		x, pages, ahead, left := newMatrix("x", len(b.sums)), param("pages"), param("ahead"), param("k")
		Label(prefix + "page")
		page, later := nextPage(pages, ahead)
		in := func(base reg.Register) func(panel, offset int) Mem {
			return func(panel, offset int) Mem { return at(base, panel*panelCols*f.stepBytes()+offset) }
		}
		b.run(prefix, x, source{at: in(page), ahead: in(later), advance: func(bytes int) {
			ADDQ(U32(bytes), page)
			ADDQ(U32(bytes), later)
		}}, pageRows(left))
		SUBQ(Imm(panelCols), left)
		JG(LabelRef(prefix + "page"))
		b.store()
	})
}

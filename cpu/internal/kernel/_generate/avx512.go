package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// blockPanels is the most panels in a block. It repeats a constant of package kernel.
const blockPanels = 4

// block is AVX-512's tile: the sums of some rows against several panels, each of
// which is one vector wide. Its chains are those of a [tile], and so are its bits.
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
	if f == bf16 || f == i8 {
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

// widen512 loads a panel's elements for one k: as float32s, or as pairs of int16s.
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
	case i8:
		VPMOVSXBW(src, v)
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

// eachOutput calls do with each sum's place in the parameter out, where the
// panels lie gap bytes apart.
func (b block) eachOutput(gap Op, do func(sum reg.VecVirtual, place Mem, row, panel int)) {
	out := newMatrix("out", len(b.sums))
	for panel := range b.sums[0] {
		if panel > 0 {
			out.move(gap)
		}
		for row, sums := range b.sums {
			do(sums[panel], out.at(row, 0), row, panel)
		}
	}
}

func (b block) store(gap Op) {
	b.eachOutput(gap, func(sum reg.VecVirtual, place Mem, _, _ int) { VMOVUPS(sum, place) })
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
					PREFETCHT1(w.ahead(panel, offset))
				}
				weights = append(weights, b.widen512(w.at(panel, offset), b.order))
			}
			for row, sums := range b.sums {
				factor := ZMM()
				VBROADCASTSS(x.at(row, 4*k), factor)
				for panel, sum := range sums {
					if b.format == i8 {
						VPDPWSSD(weights[panel], factor, sum)
					} else {
						VFMADD231PS(weights[panel], factor, sum)
					}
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
func eachBlock(f format, panels []int, body func(prefix string, b block)) {
	choose("", "panels", panels, func(prefix string, panels int) {
		choose(prefix, "rows", upTo(tileRows), func(prefix string, rows int) {
			body(prefix, newBlock(f, rows, panels))
			leave()
		})
	})
}

// outputGap returns the bytes between the outputs of panels that lie the parameter gap apart.
func outputGap() reg.Register {
	gap := param("gap")
	IMUL3Q(U32(4*panelCols), gap, gap)
	return gap
}

// start sets the sums to their parts of the parameter bias, or to zero if that is nil.
func (b block) start(prefix string) {
	b.clear()
	bias, gap := param("bias"), outputGap()
	TESTQ(bias, bias)
	JZ(LabelRef(prefix + "started"))
	for panel := range b.sums[0] {
		for _, sums := range b.sums {
			VMOVUPS(at(bias, 0), sums[panel])
		}
		ADDQ(gap, bias)
	}
	Label(prefix + "started")
}

// matmul512 multiplies by panels of size bytes, each gap panels after the last. For
// each it prefetches from ahead bytes on, and moves on by pace bytes for a cache line.
func matmul512(f format) {
	function("matmul512"+f.name, "func(out *float32, outStride int, x *float32, xStride, rows int, "+
		"w *byte, k int, bias *float32, panels, gap, size, ahead, pace int)")
	eachBlock(f, []int{1, blockPanels}, func(prefix string, b block) {
		b.start(prefix)
		if f == i8 {
			b.store(outputGap())
			b.runGroups(prefix, newMatrix("x", len(b.sums)))
			return
		}
		w, _ := b.streams()
		b.run(prefix, newMatrix("x", len(b.sums)), w, param("k"))
		b.store(outputGap())
	})
}

// streams returns the panels of matmul512, and a function that passes half a cache line.
func (b block) streams() (w source, skip func()) {
	stride, pace, offset := param("gap"), param("pace"), param("ahead")
	IMULQ(param("size"), stride)
	panels := strided(param("w"), stride, len(b.sums[0]))
	ahead := panels.clone()
	ahead.move(offset)
	w = source{at: panels.at, ahead: ahead.at, advance: func(bytes int) {
		panels.advance(bytes)
		ahead.move(pace)
	}}
	return w, func() {
		panels.advance(cacheLine / 2)
		half := clone(pace)
		SHRQ(Imm(1), half)
		ahead.move(half)
	}
}

// runGroups adds quantized panels to out. The registers hold one group's integer sums.
func (b block) runGroups(prefix string, x matrix) {
	w, skipScales := b.streams()
	k, turns := param("k"), GP64()
	Label(prefix + "group")
	b.clear()
	MOVQ(U32(groupInputs/2/b.lineSteps()), turns)
	Label(prefix + "turn")
	b.steps(x, w, b.lineSteps())()
	DECQ(turns)
	JNZ(LabelRef(prefix + "turn"))
	var scales []reg.VecVirtual
	for panel := range b.sums[0] {
		scales = append(scales, bf16.widen512(w.at(panel, 0), b.order))
	}
	Store(k, Param("k")) // Registers are short.
	b.eachOutput(outputGap(), func(sum reg.VecVirtual, total Mem, row, panel int) {
		scale := zmm.fetch(x.at(row, 0))
		VCVTDQ2PS(sum, sum)
		VMULPS(scales[panel], sum, sum)
		VFMADD213PS(total, scale, sum)
		VMOVUPS(sum, total)
	})
	skipScales()
	x.advance(4)
	Load(Param("k"), k)
	SUBQ(Imm(groupInputs), k)
	JG(LabelRef(prefix + "group"))
}

// scores512 multiplies by the first pages of a list, side by side.
func scores512(f format) {
	function("scores512"+f.name,
		"func(out *float32, outStride int, x *float32, xStride, rows int, base *byte, pages, ahead *int, panels, k int)")
	eachBlock(f, []int{1, 2, blockPanels}, func(prefix string, b block) {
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
		b.run(prefix, newMatrix("x", len(b.sums)), w, param("k"))
		b.store(Imm(4 * panelCols))
	})
}

// values512 multiplies by neighbouring panels of each page in turn.
func values512(f format) {
	function("values512"+f.name,
		"func(out *float32, outStride int, x *float32, xStride, rows int, base *byte, pages, ahead *int, panels, k int)")
	eachBlock(f, []int{1, 2, blockPanels}, func(prefix string, b block) {
		gap := Imm(4 * panelCols)
		b.eachOutput(gap, func(sum reg.VecVirtual, place Mem, _, _ int) { VMOVUPS(place, sum) })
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
		b.store(gap)
	})
}

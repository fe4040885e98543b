package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const (
	panelStreams = 3
	rowSumsBytes = 2 * blockPanels * cacheLine
)

// sweep is AVX-512's kernel for quantized weights. It goes along three panels, and unpacks each
// weight once, eight steps at a time, however many rows there are:
//
//   - The few rows that fill no block go past the weights while those are in registers.
//   - The weights then wait in the L1 cache for the blocks, which keep their sums in registers.
//
// Both ways do the same arithmetic. The rows' totals wait in the L1 cache too.
type sweep struct {
	weights [blockPanels][blockSteps]reg.VecVirtual
	// x is at the first row's inputs for the current steps, and w at their weights.
	x, xStride reg.Register
	w          panelSet
	// due is how far prefetching lags, in the unit of pace. fetchedRows counts rows of the output.
	due, fetchedRows Mem
}

// panelSet addresses a call's panels. Those past the parameter last repeat it.
type panelSet struct {
	base reg.Register
	gaps [blockPanels]reg.Register
}

func newPanelSet(base reg.Register, size Op) panelSet {
	s := panelSet{base, [...]reg.Register{nil, param("last"), param("last")}}
	INCQ(s.gaps[1])
	SHRQ(Imm(1), s.gaps[1])
	IMULQ(size, s.gaps[1])
	IMULQ(size, s.gaps[2])
	return s
}

func (s panelSet) at(panel, offset int) Mem {
	if panel == 0 {
		return at(s.base, offset)
	}
	return Mem{Base: s.base, Index: s.gaps[panel], Scale: 1, Disp: offset}
}

func (s panelSet) clone() panelSet { return panelSet{clone(s.base), s.gaps} }

// newSweep emits a kernel round body, which must move x and w through the parameter sections.
func newSweep(name string, body func(s *sweep)) {
	function(name, "func(out *float32, outStride int, start *float32, startStride int, x *float32, xStride, singles, blocks, rows int, "+
		"w *byte, size, last, sections int, shape *[7]int, bits int, sums, unpacked, ahead *byte, gap, stream, unpackPace, blockPace int)")
	s := &sweep{x: param("x"), xStride: param("xStride"), due: AllocLocal(8), fetchedRows: AllocLocal(8)}
	for i := range blockPanels * blockSteps {
		s.weights[i%blockPanels][i/blockPanels] = ZMM()
	}
	copyRows("start", func(row, total Mem) { VMOVUPS(zmm.copyOf(row), total) })
	MOVQ(U32(0), s.due)
	MOVQ(U32(0), s.fetchedRows)
	s.w = newPanelSet(param("w"), place("size"))
	body(s)
	copyRows("out", func(row, total Mem) { VMOVUPS(zmm.copyOf(total), row) })
	leave()
}

// copyRows calls move with each total, and its place in the parameter name.
func copyRows(name string, move func(row, total Mem)) {
	line := GP64()
	MOVQ(U32(cacheLine), line)
	m, sums := newPanelSet(param(name), line), param("sums")
	countDown(name+"_row", param("rows"), 1, func() {
		for panel := range blockPanels {
			move(m.at(panel, 0), at(sums, panel*cacheLine))
		}
		ADDQ(place(name+"Stride"), m.base)
		ADDQ(U32(rowSumsBytes), sums)
	})
}

// prefetchWindow fetches the parameter pace's share of each stream, in 256ths of a line. A window
// would not fit in the L1 cache.
func (s *sweep) prefetchWindow(label, pace string) {
	ADDQ(param(pace), s.due)
	JLE(LabelRef(label + "_done"))
	Label(label)
	streams := strided(param("ahead"), param("stream"), panelStreams)
	for panel := range blockPanels {
		if panel > 0 {
			streams.move(place("gap"))
		}
		for i := range panelStreams {
			PREFETCHT1(streams.at(i, 0))
		}
	}
	ADDQ(Imm(cacheLine), place("ahead"))
	SUBQ(U32(256), s.due)
	JG(LabelRef(label))
	Label(label + "_done")
}

// prefetchOutput fetches the next row of the output, whose stores would otherwise hold up
// those of the next call's sums.
func (s *sweep) prefetchOutput(label string) {
	row := GP64()
	MOVQ(s.fetchedRows, row)
	CMPQ(row, place("rows"))
	JGE(LabelRef(label))
	INCQ(s.fetchedRows)
	IMULQ(place("outStride"), row)
	ADDQ(place("out"), row)
	for panel := range blockPanels {
		PREFETCHT0(at(row, panel*cacheLine))
	}
	Label(label)
}

// unlessZero emits body, and skips it if the parameter name is zero.
func unlessZero(name, label string, body func()) {
	CMPQ(place(name), Imm(0))
	JE(LabelRef(label))
	body()
	Label(label)
}

// vectors has one for each panel.
type vectors [blockPanels]reg.VecVirtual

func newVectors() vectors { return vectors{ZMM(), ZMM(), ZMM()} }

// loadVectors reads neighbouring cache lines.
func loadVectors(src Mem) (v vectors) {
	for panel := range v {
		v[panel] = zmm.copyOf(src.Offset(panel * cacheLine))
	}
	return v
}

func (v vectors) store(dst Mem) {
	for panel, vector := range v {
		VMOVUPS(vector, dst.Offset(panel*cacheLine))
	}
}

func (v vectors) clear() {
	for _, vector := range v {
		zero(vector)
	}
}

// vectorsBytes is the size of stored vectors.
const vectorsBytes = blockPanels * cacheLine

// keep stores the unpacked weights at dst, step by step.
func (s *sweep) keep(dst Mem) {
	for step := range blockSteps {
		s.step(step).store(dst.Offset(step * vectorsBytes))
	}
}

func (s *sweep) step(i int) vectors {
	return vectors{s.weights[0][i], s.weights[1][i], s.weights[2][i]}
}

// row is one row's integer sums. x is at its inputs, and totals at its totals in the cache.
type row struct {
	sums      vectors
	x, totals Mem
}

// add adds the row's word at that offset times one step's weights to the sums.
func (r row) add(dot func(...Op), offset int, weights vectors) {
	factors := zmm.splat(r.x.Offset(offset))
	for panel, sum := range r.sums {
		dot(factors, weights[panel], sum)
	}
}

// scale turns the sums into float32s, and returns the row's own scale, which is at that offset.
func (r row) scale(scales vectors, offset int) reg.VecVirtual {
	for panel, sum := range r.sums {
		VCVTDQ2PS(sum, sum)
		VMULPS(scales[panel], sum, sum)
	}
	return zmm.splat(r.x.Offset(offset))
}

// total turns the sums into the row's new totals.
func (r row) total(scales vectors, offset int) {
	scale := r.scale(scales, offset)
	for panel, sum := range r.sums {
		VFMADD213PS(r.totals.Offset(panel*cacheLine), scale, sum)
	}
}

// eachSingle emits body for each of the rows that fill no block. They come first.
func (s *sweep) eachSingle(label string, body func(r row)) {
	x, totals := clone(s.x), param("sums")
	countDown(label, param("singles"), 1, func() {
		body(row{newVectors(), at(x, 0), at(totals, 0)})
		ADDQ(s.xStride, x)
		ADDQ(U32(rowSumsBytes), totals)
	})
}

// eachBlock emits body for each block of that many rows, whose inputs start at first in the
// first row. body may move x.
func (s *sweep) eachBlock(label string, size int, first reg.Register, body func(x matrix, rows []row)) {
	top, totals := param("singles"), param("singles")
	IMULQ(s.xStride, top)
	ADDQ(first, top)
	IMUL3Q(U32(rowSumsBytes), totals, totals)
	ADDQ(place("sums"), totals)
	countDown(label, param("blocks"), 1, func() {
		x, rows := strided(clone(top), s.xStride, size), make([]row, size)
		for i := range rows {
			rows[i] = row{newVectors(), x.at(i, 0), at(totals, i*rowSumsBytes)}
		}
		body(x, rows)
		LEAQ(Mem{Base: top, Index: s.xStride, Scale: uint8(size)}, top)
		ADDQ(U32(size*rowSumsBytes), totals)
	})
}

// addSteps adds some of the unpacked steps at w to a block's sums.
func addSteps(rows []row, dot func(...Op), w reg.Register, from, to int) {
	for step := from; step < to; step++ {
		weights := loadVectors(at(w, step*vectorsBytes))
		for _, r := range rows {
			r.add(dot, 4*step, weights)
		}
	}
}

// orMasked is the truth table with which VPTERNLOGD adds the bits that two operands share.
const orMasked = 0xf8

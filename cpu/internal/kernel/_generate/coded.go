package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const (
	blockInputs, blockSteps = 32, 8
	halvesBytes, runBytes   = 2 * panelCols, 12
)

// These are the elements of a codedShape.
const (
	shapeSections = 8 * iota
	shapeBlocks
	shapeHeader
	shapeTwoRuns
	shapeSecond
	shapeOffsets
	shapeBlockBytes
)

const codedParams = "out *float32, outStride int, x *float32, xStride int, w *byte, shape *[7]int, bias *float32, "

// codes is a form of block. Its value is the lines that one takes, except for unpacked.
type codes int

const (
	// unpacked is any width below 8 bits, with a byte for each code.
	unpacked codes = 0
	// signed is 8-bit codes, which multiply int16s.
	signed codes = 8
)

func packedCodes() []codes { return []codes{2, 3, 4, 5, 6} }

func (c codes) String() string {
	if c == unpacked {
		return "Bytes"
	}
	return fmt.Sprint("Q", int(c))
}

func (c codes) lines() int {
	if c == unpacked {
		return blockSteps
	}
	return int(c)
}

// steps returns the words of a row's integers in a block.
func (c codes) steps() int {
	if c == signed {
		return 2 * blockSteps
	}
	return blockSteps
}

// piece repeats the type of package kernel.
type piece struct{ to, line, from, width int }

func (c codes) pieces(step int) (pieces []piece) {
	n := int(c)
	if step < n {
		return []piece{{line: step, width: n}}
	}
	for to := 0; to < n; {
		spare := (step-n)*n + to
		p := piece{to: to, line: spare / (8 - n), from: n + spare%(8-n)}
		p.width = min(n-to, 8-p.from)
		pieces, to = append(pieces, p), to+p.width
	}
	return pieces
}

func byteMask(mask int) Mem { return bits(fmt.Sprintf("bytes_%02x", mask), uint32(mask)*0x01010101) }

// load returns one vector of a step of the block at src. low, unless it is nil, holds the
// mask of a whole code. Packed codes come only in AVX2 vectors.
func (c codes) load(w width, src Mem, step, part int, low reg.VecVirtual) (v reg.VecVirtual) {
	switch c {
	case unpacked:
		return w.copyOf(src.Offset(step*cacheLine + part*vectorBytes))
	case signed:
		v = w.vector()
		VPMOVSXBW(src.Offset(step*vectorBytes+part*vectorBytes/2), v)
		return v
	}
	for _, p := range c.pieces(step) {
		line, bits := src.Offset(p.line*cacheLine+part*vectorBytes), w.vector()
		if p.from == 0 && low != nil {
			VANDPS(line, low, bits)
			return bits
		}
		VMOVUPS(line, bits)
		if p.from > p.to {
			VPSRLW(Imm(uint64(p.from-p.to)), bits, bits)
		} else if p.from < p.to {
			VPSLLW(Imm(uint64(p.to-p.from)), bits, bits)
		}
		if p.width == int(c) && low != nil {
			VANDPS(low, bits, bits)
		} else {
			VANDPS(byteMask((1<<p.width-1)<<p.to), bits, bits)
		}
		if v != nil {
			VORPS(v, bits, bits)
		}
		v = bits
	}
	return v
}

// eachBlockOf emits the loops through the sections and blocks of panels. header is told
// that w is at a section's start, and must move it past the header.
func eachBlockOf(prefix string, shape reg.Register, header, block func()) {
	sections, blocks := GP64(), GP64()
	MOVQ(at(shape, shapeSections), sections)
	Label(prefix + "section")
	header()
	MOVQ(at(shape, shapeBlocks), blocks)
	Label(prefix + "block")
	block()
	DECQ(blocks)
	JNZ(LabelRef(prefix + "block"))
	DECQ(sections)
	JNZ(LabelRef(prefix + "section"))
}

// unpackCodes copies a panel, and gives each code a byte.
func unpackCodes(c codes) {
	function(fmt.Sprint("unpack", c), "func(dst, src *byte, shape *[7]int)")
	dst, src, shape, low := param("dst"), param("src"), param("shape"), fetch(byteMask(1<<c-1))
	eachBlockOf("", shape, func() {
		n := GP64()
		MOVQ(at(shape, shapeHeader), n)
		Label("header")
		VMOVUPS(fetch(at(src, 0)), at(dst, 0))
		ADDQ(Imm(vectorBytes), src)
		ADDQ(Imm(vectorBytes), dst)
		SUBQ(Imm(vectorBytes), n)
		JNZ(LabelRef("header"))
	}, func() {
		for i := range 2 * blockSteps {
			VMOVUPS(c.load(ymm, at(src, 0), i/2, i%2, low), at(dst, i*vectorBytes))
		}
		ADDQ(U32(c.lines()*cacheLine), src)
		ADDQ(U32(blockSteps*cacheLine), dst)
	})
	leave()
}

// codedTile multiplies some rows by some coded panels. The registers hold one run's integer
// sums, while the totals wait on the stack. Every shape does the same float arithmetic.
type codedTile struct {
	width
	codes
	rows, panels int
	// columns holds the vectors of outputs, in the batches that share a load of x.
	columns [][]column

	x, w, header  matrix
	shape, totals reg.Register
	low           reg.VecVirtual
}

// column is a vector of a panel's outputs, with a sum for each row.
type column struct {
	panel, part int
	sums        []reg.VecVirtual
}

func newCodedTile(w width, c codes, rows, panels int) *codedTile {
	t := &codedTile{width: w, codes: c, rows: rows, panels: panels}
	for panel := range panels {
		if w == ymm || panel == 0 {
			t.columns = append(t.columns, nil)
		}
		for part := range panelCols / int(w) {
			col := column{panel: panel, part: part}
			for range rows {
				col.sums = append(col.sums, w.vector())
			}
			t.columns[len(t.columns)-1] = append(t.columns[len(t.columns)-1], col)
		}
	}
	return t
}

func (t *codedTile) each(do func(col column, row int, sum reg.VecVirtual)) {
	for _, batch := range t.columns {
		for _, col := range batch {
			for row, sum := range col.sums {
				do(col, row, sum)
			}
		}
	}
}

func (t *codedTile) total(col column, row int) Mem {
	return at(t.totals, (col.panel*t.rows+row)*cacheLine+col.part*vectorBytes)
}

// run emits the whole product. Panels lie size bytes apart, and their outputs gap bytes, or
// side by side if that is nil.
// frame has room for the totals, and a cache line more. prefetch is called at each step.
func (t *codedTile) run(prefix string, frame Mem, size, gap reg.Register, prefetch func(step int)) {
	t.totals = GP64()
	LEAQ(frame.Offset(cacheLine), t.totals)
	ANDQ(I8(-cacheLine), t.totals)
	t.each(func(_ column, _ int, sum reg.VecVirtual) { zero(sum) })
	bias := strided(param("bias"), gap, 1)
	TESTQ(bias.bases[0], bias.bases[0])
	JZ(LabelRef(prefix + "started"))
	t.eachOutput(bias, gap, func(sum reg.VecVirtual, _, offset int) { VMOVUPS(bias.at(0, offset), sum) })
	Label(prefix + "started")
	t.each(func(col column, row int, sum reg.VecVirtual) { VMOVUPS(sum, t.total(col, row)) })

	t.x, t.w, t.shape = newMatrix("x", t.rows), strided(param("w"), size, t.panels), param("shape")
	if t.codes != unpacked && t.codes != signed && t.rows == 1 {
		t.low = t.fetch(byteMask(1<<t.codes - 1))
	}
	eachBlockOf(prefix, t.shape, func() {
		t.header = t.w.clone()
		t.w.move(at(t.shape, shapeHeader))
	}, func() { t.block(prefix, prefetch) })

	out := newMatrix("out", t.rows)
	t.eachOutput(out, gap, func(sum reg.VecVirtual, row, offset int) { VMOVUPS(sum, out.at(row, offset)) })
}

// eachOutput calls do with each sum, and moves m on to each panel's outputs in turn.
func (t *codedTile) eachOutput(m matrix, gap reg.Register, do func(sum reg.VecVirtual, row, offset int)) {
	for panel := range t.panels {
		if panel > 0 && gap != nil {
			m.move(gap)
		} else if panel > 0 {
			m.advance(cacheLine)
		}
		t.each(func(col column, row int, sum reg.VecVirtual) {
			if col.panel == panel {
				do(sum, row, col.part*vectorBytes)
			}
		})
	}
}

// block emits the one or two runs of a block.
func (t *codedTile) block(prefix string, prefetch func(step int)) {
	steps := t.steps()
	tail, header := 4*steps, t.header.clone()
	half := func(from int) {
		for step := from; step < from+steps/2; step++ {
			if step*blockSteps%steps == 0 {
				prefetch(step * blockSteps / steps)
			}
			t.step(step, step == 0)
		}
	}
	half(0)
	CMPQ(at(t.shape, shapeTwoRuns), Imm(0))
	JE(LabelRef(prefix + "second_half"))
	t.finish(prefix+"first_", header, tail)
	t.begin(tail + runBytes)
	header.move(at(t.shape, shapeSecond))
	Label(prefix + "second_half")
	half(steps / 2)
	// The last run's words end the block, whether it has one run or two.
	t.x.move(at(t.shape, shapeBlockBytes))
	t.finish(prefix+"last_", header, -runBytes)
	t.w.advance(t.lines() * cacheLine)
}

// begin starts the sums of a run, whose words are at that offset in x.
func (t *codedTile) begin(tail int) {
	firsts := t.columns[0][0].sums
	t.each(func(_ column, row int, sum reg.VecVirtual) {
		switch {
		case t.codes == signed:
			zero(sum)
		case sum == firsts[row]:
			VBROADCASTSS(t.x.at(row, tail), sum)
		default:
			VMOVAPS(firsts[row], sum)
		}
	})
}

// step adds one word of each row times one step of each panel. Sums of int16s may wrap
// round on the way, but end within range. The first step of a block also begins its sums.
func (t *codedTile) step(step int, first bool) {
	multiply, add := VPMADDUBSW, VPADDW
	if t.codes == signed {
		multiply, add = VPMADDWD, VPADDD
	}
	for _, batch := range t.columns {
		var weights []reg.VecVirtual
		for _, col := range batch {
			weights = append(weights, t.load(t.width, t.w.at(col.panel, 0), step, col.part, t.low))
		}
		for row := range t.rows {
			factors := t.splat(t.x.at(row, 4*step))
			for i, col := range batch {
				products, sum := t.vector(), col.sums[row]
				if first {
					products = sum
				}
				multiply(factors, weights[i], products)
				if !first {
					add(products, sum, sum)
				}
			}
			if first && t.codes != signed {
				start := t.splat(t.x.at(row, 4*t.steps()))
				for _, col := range batch {
					add(start, col.sums[row], col.sums[row])
				}
			}
		}
	}
}

// finish adds a run's sums to the totals, and leaves those in the registers too.
func (t *codedTile) finish(prefix string, header matrix, tail int) {
	// withTerms pairs each sum with a float16 of the header and a word of its row.
	withTerms := func(offset, word int, do func(sum, term, factor reg.VecVirtual, total Mem)) {
		for _, batch := range t.columns {
			var terms []reg.VecVirtual
			for i, col := range batch {
				terms = append(terms, t.vector())
				VCVTPH2PS(header.at(col.panel, offset+col.part*vectorBytes/2), terms[i])
			}
			for row := range t.rows {
				factor := t.splat(t.x.at(row, tail+4*word))
				for i, col := range batch {
					do(col.sums[row], terms[i], factor, t.total(col, row))
				}
			}
		}
	}
	var ones reg.VecVirtual
	if t.codes != signed {
		ones = t.fetch(bits("int16_ones", 0x00010001))
	}
	withTerms(0, 1, func(sum, scales, scale reg.VecVirtual, total Mem) {
		if ones != nil {
			VPMADDWD(ones, sum, sum)
		}
		VCVTDQ2PS(sum, sum)
		VMULPS(scales, sum, sum)
		VFMADD213PS(total, scale, sum)
	})
	CMPQ(at(t.shape, shapeOffsets), Imm(0))
	JE(LabelRef(prefix + "scaled"))
	withTerms(halvesBytes, 2, func(sum, offsets, inputs reg.VecVirtual, _ Mem) { VFMADD231PS(offsets, inputs, sum) })
	Label(prefix + "scaled")
	t.each(func(col column, row int, sum reg.VecVirtual) { VMOVUPS(sum, t.total(col, row)) })
}

// paced returns a prefetch of the parameter pace's bytes for each block.
func paced(prefix string) func(int) {
	prefetch := prefetcher(param("ahead"))
	return func(step int) {
		if step == 0 {
			prefetch(prefix + "prefetch")
		}
	}
}

func matmulCoded(c codes, rows int) {
	function(fmt.Sprintf("matmul%sx%d", c, rows), "func("+codedParams+"ahead *byte, pace int)")
	newCodedTile(ymm, c, rows, 1).run("", AllocLocal((rows+1)*cacheLine), nil, nil, paced(""))
	leave()
}

// matmulCoded512 is [matmul512] for coded panels.
func matmulCoded512(c codes) {
	function(fmt.Sprint("matmul512", c), "func("+codedParams+"ahead *byte, pace, rows, panels, size int)")
	Attributes(0) // The frame is too large to go without a check of the stack.
	frame := AllocLocal((tileRows*blockPanels + 1) * cacheLine)
	choose("", "panels", []int{1, blockPanels}, func(prefix string, panels int) {
		choose(prefix, "rows", upTo(tileRows), func(prefix string, rows int) {
			newCodedTile(zmm, c, rows, panels).run(prefix, frame, param("size"), nil, paced(prefix))
			leave()
		})
	})
}

// wideCoded is [wide] for coded panels.
func wideCoded(c codes, rows, panels int) {
	function(fmt.Sprintf("wide%sx%d", c, rows), "func("+codedParams+"gap, size int)")
	t, gap, size := newCodedTile(ymm, c, rows, panels), param("gap"), param("size")
	IMULQ(gap, size)
	IMUL3Q(U32(4*panelCols), gap, gap)
	t.run("", AllocLocal((rows*panels+1)*cacheLine), size, gap, func(step int) {
		// One more line than a block has makes up for the headers.
		for line := range c.lines() + 1 {
			if line*blockSteps/(c.lines()+1) == step {
				for panel := range panels {
					PREFETCHT0(t.w.at(panel, streamAhead+line*cacheLine))
				}
			}
		}
	})
	leave()
}

// quantizeBlocks quantizes n whole blocks of activations for codes, which is unpacked or signed.
func quantizeBlocks(c codes, run int) {
	function(fmt.Sprintf("quantizeFor%sBy%d", c, run), "func(out, x *float32, n int, minusZero int32)")
	out, x, minusZero := param("out"), param("x"), broadcast("minusZero")
	largest, size := constant("byte_steps", math.MaxInt8), 4*c.steps()/blockInputs
	if c == signed {
		largest = constant("activation_steps", activationSteps)
	}
	countDown("block", param("n"), 1, func() {
		for from := 0; from < blockInputs; from += run {
			scale := fetch(constant("least_peak", leastPeak))
			for k := from; k < from+run; k += lanes {
				raise(scale, fetch(at(x, 4*k)))
			}
			ymm.reduce(scale, VPMAXUD)
			VDIVPS(largest, scale, scale)
			inverse, sums := invert(scale), YMM()
			zero(sums)
			for k := from; k < from+run; k += 2 * lanes {
				a, b := YMM(), YMM()
				for i, v := range []reg.VecVirtual{a, b} {
					VMULPS(at(x, 4*k+i*vectorBytes), inverse, v)
					VCVTPS2DQ(v, v)
					VPADDD(v, sums, sums)
				}
				if c == signed {
					narrow(a, b, at(out, k*size))
					continue
				}
				VPACKSSDW(b, a, a)
				VEXTRACTI128(Imm(1), a, b.AsX())
				VPACKSSWB(b.AsX(), a.AsX(), a.AsX())
				VPSHUFD(Imm(0b11011000), a.AsX(), a.AsX())
				VMOVDQU(a.AsX(), at(out, k*size))
			}
			storeRun(at(out, blockInputs*size+from/run*runBytes), sums, scale, minusZero)
		}
		ADDQ(U32(4*blockInputs), x)
		ADDQ(U32(blockInputs*size+blockInputs/run*runBytes), out)
	})
	leave()
}

// storeRun writes the three words of a run. Lane i of sums has those of inputs i, i+8 and so on.
func storeRun(dst Mem, sums, scale, minusZero reg.VecVirtual) {
	s, other := sums.AsX(), XMM()
	VEXTRACTI128(Imm(1), sums, other)
	VPADDD(other, s, s)
	VPHADDD(s, s, s)
	VPMULLD(minusZero.AsX(), s, other)
	VPACKSSDW(other, other, other)
	VMOVD(other, dst)
	VMOVSS(scale.AsX(), dst.Offset(4))
	VPHADDD(s, s, s)
	VCVTDQ2PS(s, s)
	VMULSS(scale.AsX(), s, s)
	VMOVSS(s, dst.Offset(8))
}

func coded() {
	for rows := 1; rows <= tileRows; rows++ {
		matmulCoded(unpacked, rows)
		matmulCoded(signed, rows)
	}
	for _, c := range append(packedCodes(), signed) {
		for rows := 1; rows <= tileRows/2; rows++ {
			wideCoded(c, rows, tileRows/max(rows, 2))
		}
	}
	for _, c := range packedCodes() {
		unpackCodes(c)
	}
	for _, run := range []int{blockInputs / 2, blockInputs} {
		quantizeBlocks(unpacked, run)
		quantizeBlocks(signed, run)
	}
}

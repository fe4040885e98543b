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
	halvesBytes, runBytes   = 2 * panelCols, 16
)

// These are the words that follow a run's activations.
const (
	runStart = 4 * iota
	runScale
	runTotal
	runUnsigned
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
	// signed is 8-bit codes, whose products need 32-bit sums.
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
// mask of a whole code.
func (c codes) load(src Mem, step, part int, low reg.VecVirtual) (v reg.VecVirtual) {
	if c == unpacked || c == signed {
		return fetch(src.Offset(step*cacheLine + part*vectorBytes))
	}
	for _, p := range c.pieces(step) {
		line, bits := src.Offset(p.line*cacheLine+part*vectorBytes), YMM()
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
func eachBlockOf(shape reg.Register, header, block func()) {
	sections, blocks := GP64(), GP64()
	MOVQ(at(shape, shapeSections), sections)
	Label("section")
	header()
	MOVQ(at(shape, shapeBlocks), blocks)
	Label("block")
	block()
	DECQ(blocks)
	JNZ(LabelRef("block"))
	DECQ(sections)
	JNZ(LabelRef("section"))
}

// unpackCodes copies a panel, and gives each code a byte.
func unpackCodes(c codes) {
	function(fmt.Sprint("unpack", c), "func(dst, src *byte, shape *[7]int)")
	dst, src, shape, low := param("dst"), param("src"), param("shape"), fetch(byteMask(1<<c-1))
	eachBlockOf(shape, func() {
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
			VMOVUPS(c.load(at(src, 0), i/2, i%2, low), at(dst, i*vectorBytes))
		}
		ADDQ(U32(c.lines()*cacheLine), src)
		ADDQ(U32(blockSteps*cacheLine), dst)
	})
	leave()
}

// codedTile multiplies some rows by some coded panels. The registers hold one run's integer
// sums, while the totals wait on the stack. Every shape does the same float arithmetic.
type codedTile struct {
	codes
	rows, panels int
	// columns holds the vectors of outputs, by panel. Those of a panel share a load of x.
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

func newCodedTile(c codes, rows, panels int) *codedTile {
	t := &codedTile{codes: c, rows: rows, panels: panels}
	for panel := range panels {
		t.columns = append(t.columns, nil)
		for part := range panelCols / lanes {
			col := column{panel: panel, part: part}
			for range rows {
				col.sums = append(col.sums, YMM())
			}
			t.columns[panel] = append(t.columns[panel], col)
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

// run emits the whole product. Panels lie size bytes apart, and their outputs gap bytes.
// frame has room for the totals, and a cache line more. prefetch is called at each step.
func (t *codedTile) run(frame Mem, size, gap reg.Register, prefetch func(step int)) {
	t.totals = GP64()
	LEAQ(frame.Offset(cacheLine), t.totals)
	ANDQ(I8(-cacheLine), t.totals)
	t.each(func(_ column, _ int, sum reg.VecVirtual) { zero(sum) })
	bias := strided(param("bias"), gap, 1)
	TESTQ(bias.bases[0], bias.bases[0])
	JZ(LabelRef("started"))
	t.eachOutput(bias, gap, func(sum reg.VecVirtual, _, offset int) { VMOVUPS(bias.at(0, offset), sum) })
	Label("started")
	t.each(func(col column, row int, sum reg.VecVirtual) { VMOVUPS(sum, t.total(col, row)) })

	t.x, t.w, t.shape = newMatrix("x", t.rows), strided(param("w"), size, t.panels), param("shape")
	if t.codes != unpacked && t.codes != signed && t.rows == 1 {
		t.low = fetch(byteMask(1<<t.codes - 1))
	}
	eachBlockOf(t.shape, func() {
		t.header = t.w.clone()
		t.w.move(at(t.shape, shapeHeader))
	}, func() { t.block(prefetch) })

	out := newMatrix("out", t.rows)
	t.eachOutput(out, gap, func(sum reg.VecVirtual, row, offset int) { VMOVUPS(sum, out.at(row, offset)) })
}

// eachOutput calls do with each sum, and moves m on to each panel's outputs in turn.
func (t *codedTile) eachOutput(m matrix, gap reg.Register, do func(sum reg.VecVirtual, row, offset int)) {
	for panel := range t.panels {
		if panel > 0 {
			m.move(gap)
		}
		t.each(func(col column, row int, sum reg.VecVirtual) {
			if col.panel == panel {
				do(sum, row, col.part*vectorBytes)
			}
		})
	}
}

// block emits the one or two runs of a block.
func (t *codedTile) block(prefetch func(step int)) {
	const steps, tail = blockSteps, blockInputs
	header := t.header.clone()
	half := func(from int) {
		for step := from; step < from+steps/2; step++ {
			prefetch(step)
			if t.codes == signed {
				t.signedStep(step)
			} else {
				t.step(step, step == 0)
			}
		}
	}
	if t.codes == signed {
		t.begin(tail)
	}
	half(0)
	CMPQ(at(t.shape, shapeTwoRuns), Imm(0))
	JE(LabelRef("second_half"))
	t.finish("first_", header, tail)
	t.begin(tail + runBytes)
	header.move(at(t.shape, shapeSecond))
	Label("second_half")
	half(steps / 2)
	// The last run's words end the block, whether it has one run or two.
	t.x.move(at(t.shape, shapeBlockBytes))
	t.finish("last_", header, -runBytes)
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
	for _, batch := range t.columns {
		var weights []reg.VecVirtual
		for _, col := range batch {
			weights = append(weights, t.load(t.w.at(col.panel, 0), step, col.part, t.low))
		}
		for row := range t.rows {
			factors := ymm.splat(t.x.at(row, 4*step))
			for i, col := range batch {
				products, sum := YMM(), col.sums[row]
				if first {
					products = sum
				}
				VPMADDUBSW(factors, weights[i], products)
				if !first {
					VPADDW(products, sum, sum)
				}
			}
			if first {
				start := ymm.splat(t.x.at(row, blockInputs+runStart))
				for _, col := range batch {
					VPADDW(start, col.sums[row], col.sums[row])
				}
			}
		}
	}
}

// signedStep is step for 8-bit codes. A pair of their products fits in 16 bits only if the
// unsigned operand is a magnitude, so the activations take over the codes' signs.
func (t *codedTile) signedStep(step int) {
	for _, batch := range t.columns {
		for _, col := range batch {
			weights, sizes := t.load(t.w.at(col.panel, 0), step, col.part, nil), YMM()
			VPABSB(weights, sizes)
			for row, sum := range col.sums {
				v := ymm.splat(t.x.at(row, 4*step))
				VPSIGNB(weights, v, v)
				VPMADDUBSW(v, sizes, v)
				VPMADDWD(int16Ones(), v, v)
				VPADDD(v, sum, sum)
			}
		}
	}
}

func int16Ones() Mem { return bits("int16_ones", 0x00010001) }

// finish adds a run's sums to the totals, and leaves those in the registers too.
func (t *codedTile) finish(prefix string, header matrix, tail int) {
	// withTerms pairs each sum with a float16 of the header and a word of its row.
	withTerms := func(offset, word int, do func(sum, term, factor reg.VecVirtual, total Mem)) {
		for _, batch := range t.columns {
			var terms []reg.VecVirtual
			for i, col := range batch {
				terms = append(terms, YMM())
				VCVTPH2PS(header.at(col.panel, offset+col.part*vectorBytes/2), terms[i])
			}
			for row := range t.rows {
				factor := ymm.splat(t.x.at(row, tail+word))
				for i, col := range batch {
					do(col.sums[row], terms[i], factor, t.total(col, row))
				}
			}
		}
	}
	var ones reg.VecVirtual
	if t.codes != signed {
		ones = fetch(int16Ones())
	}
	withTerms(0, runScale, func(sum, scales, scale reg.VecVirtual, total Mem) {
		if ones != nil {
			VPMADDWD(ones, sum, sum)
		}
		VCVTDQ2PS(sum, sum)
		VMULPS(scales, sum, sum)
		VFMADD213PS(total, scale, sum)
	})
	CMPQ(at(t.shape, shapeOffsets), Imm(0))
	JE(LabelRef(prefix + "scaled"))
	withTerms(halvesBytes, runTotal, func(sum, offsets, inputs reg.VecVirtual, _ Mem) { VFMADD231PS(offsets, inputs, sum) })
	Label(prefix + "scaled")
	t.each(func(col column, row int, sum reg.VecVirtual) { VMOVUPS(sum, t.total(col, row)) })
}

// paced returns a prefetch of the parameter pace's bytes for each block.
func paced() func(int) {
	prefetch := prefetcher(param("ahead"))
	return func(step int) {
		if step == 0 {
			prefetch("prefetch")
		}
	}
}

func matmulCoded(c codes, rows int) {
	function(fmt.Sprintf("matmul%sx%d", c, rows), "func("+codedParams+"ahead *byte, pace int)")
	newCodedTile(c, rows, 1).run(AllocLocal((rows+1)*cacheLine), nil, nil, paced())
	leave()
}

// wideCoded is [wide] for coded panels.
func wideCoded(c codes, rows, panels int) {
	function(fmt.Sprintf("wide%sx%d", c, rows), "func("+codedParams+"gap, size int)")
	t, gap, size := newCodedTile(c, rows, panels), param("gap"), param("size")
	IMULQ(gap, size)
	IMUL3Q(U32(4*panelCols), gap, gap)
	t.run(AllocLocal((rows*panels+1)*cacheLine), size, gap, func(step int) {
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

// quantizeBlocks quantizes n whole blocks of activations.
func quantizeBlocks(run int) {
	function(fmt.Sprint("quantizeBytesBy", run), "func(out, x *float32, n int, minusZero, minusHalf int32)")
	out, x, minusZero, minusHalf := param("out"), param("x"), broadcast("minusZero"), broadcast("minusHalf")
	largest := constant("byte_steps", math.MaxInt8)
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
				VPACKSSDW(b, a, a)
				VEXTRACTI128(Imm(1), a, b.AsX())
				VPACKSSWB(b.AsX(), a.AsX(), a.AsX())
				VPSHUFD(Imm(0b11011000), a.AsX(), a.AsX())
				VMOVDQU(a.AsX(), at(out, k))
			}
			storeRun(at(out, blockInputs+from/run*runBytes), sums, scale, minusZero, minusHalf)
		}
		ADDQ(U32(4*blockInputs), x)
		ADDQ(U32(blockInputs+blockInputs/run*runBytes), out)
	})
	leave()
}

// storeRun writes the four words of a run. Lane i of sums has those of inputs i, i+8 and so on.
func storeRun(dst Mem, sums, scale, minusZero, minusHalf reg.VecVirtual) {
	s, other := sums.AsX(), XMM()
	VEXTRACTI128(Imm(1), sums, other)
	VPADDD(other, s, s)
	VPHADDD(s, s, s)
	VPMULLD(minusZero.AsX(), s, other)
	VPACKSSDW(other, other, other)
	VMOVD(other, dst)
	VMOVSS(scale.AsX(), dst.Offset(runScale))
	VPHADDD(s, s, s)
	VPMULLD(minusHalf.AsX(), s, other)
	VMOVD(other, dst.Offset(runUnsigned))
	VCVTDQ2PS(s, s)
	VMULSS(scale.AsX(), s, s)
	VMOVSS(s, dst.Offset(runTotal))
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
		quantizeBlocks(run)
	}
}

package main

import "fmt"

// These repeat constants of package kernel.
const (
	blockSteps            = 8
	halvesBytes, runBytes = 2 * panelCols, 16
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

// Coded tiles reuse the registers of the pages.
const shape, sections, blocksLeft, headerAt, termsAt, skip = base, pageList, aheadList, left, gap, count

var (
	sdot   = opcode{"sdot v%d.4s, v%d.16b, v%d.4b[0]", 0x4f80e000}
	saddlp = opcode{"saddlp v%d.4s, v%d.8h", 0x4e602800}
)

// eachBlock emits the loops through the sections and blocks of a panel.
func (a *assembler) eachBlock(header, block func()) {
	a.param("shape", shape)
	a.emit("MOVD %d(%s), %s", shapeSections, shape, sections)
	a.label("section")
	a.emit("MOVD %d(%s), %s", shapeHeader, shape, temp)
	header()
	a.emit("MOVD %d(%s), %s", shapeBlocks, shape, blocksLeft)
	a.label("block")
	block()
	a.emit("SUBS $1, %s", blocksLeft)
	a.emit("BNE block")
	a.emit("SUBS $1, %s", sections)
	a.emit("BNE section")
}

// unpackCodes copies a panel, and gives each code a byte. It takes a block's lines apart as
// kernel.Coding.pieces describes.
func (a *assembler) unpackCodes(bits int) {
	const src, dst = w0, x0
	const mask, piece, codes, lines vec = 0, 1, 2, 8
	a.function(fmt.Sprint("unpackQ", bits), "(dst, src *byte, shape *[7]int)", 0)
	a.param("dst", dst)
	a.param("src", src)
	a.splat(mask, (1<<bits-1)*0x01010101)
	a.eachBlock(func() {
		a.countDown("header", temp, halvesBytes, func() {
			a.load(codes, 2, src, 0)
			a.store(codes, 2, dst, 0)
			a.emit("ADD $%d, %s", halvesBytes, src)
			a.emit("ADD $%d, %s", halvesBytes, dst)
		})
	}, func() {
		a.load(lines, bits*rowVectors, src, 0)
		for step := range blockSteps {
			for i := range vec(rowVectors) {
				code := lines + vec(step*rowVectors) + i
				// Each piece replaces the bits from its own up, so only the last needs the mask.
				for to := 0; step >= bits && to < bits; {
					spare := (step-bits)*bits + to
					line, from := lines+vec(spare/(8-bits)*rowVectors)+i, bits+spare%(8-bits)
					if code = codes + i; to == 0 {
						a.emit("VUSHR $%d, V%d.B16, V%d.B16", from, line, code)
					} else {
						a.emit("VUSHR $%d, V%d.B16, V%d.B16", from, line, piece)
						a.emit("VSLI $%d, V%d.B16, V%d.B16", to, piece, code)
					}
					to += 8 - from
				}
				a.emit("VAND V%d.B16, V%d.B16, V%d.B16", mask, code, codes+i)
			}
			a.store(codes, rowVectors, dst, step*cacheLine)
		}
		a.emit("ADD $%d, %s", bits*cacheLine, src)
		a.emit("ADD $%d, %s", blockSteps*cacheLine, dst)
	})
	a.emit("RET")
}

// matmulCoded multiplies by a panel with a byte for each code. It needs the dot product extension.
func (a *assembler) matmulCoded(rows int) {
	t := a.newTile("matmul", format{"Bytes", i8.stepBytes}, rows, 1, "w *byte, shape *[7]int, bias *float32, ahead *byte, pace int")
	vectors := rows * rowVectors
	a.param("w", w0)
	a.param("ahead", ahead)
	a.param("pace", pace)
	a.emit("ADD $%d, %s", blockSteps-1, pace)
	a.emit("LSR $3, %s", pace) // Each step takes a share.
	t.start()
	t.emit("MOVD $totals-%d(SP), %s", vectors*vectorBytes, totals)
	t.store(sum0, vectors, totals, 0)
	a.eachBlock(func() {
		a.emit("MOVD %s, %s", w0, headerAt)
		a.emit("ADD %s, %s", temp, w0)
	}, t.block)
	t.transfer(0, a.store)
	a.emit("RET")
}

// block emits the one or two runs of a block. termsAt points at a run's scales, and its words
// are skip bytes past those of the first.
func (t tile) block() {
	const steps = blockSteps
	half := func(from int) {
		for step := from; step < from+steps/2; step++ {
			t.emit("PRFM (%s), PLDL1KEEP", ahead)
			t.emit("ADD %s, %s", pace, ahead)
			t.codedStep(step)
		}
	}
	t.emit("MOVD %s, %s", headerAt, termsAt)
	t.emit("MOVD $%d, %s", 4*steps, skip)
	t.beginRun()
	half(0)
	t.emit("MOVD %d(%s), %s", shapeTwoRuns, shape, temp)
	t.emit("CBZ %s, second_half", temp)
	t.finishRun("first")
	t.emit("MOVD %d(%s), %s", shapeSecond, shape, temp)
	t.emit("ADD %s, %s", temp, termsAt)
	t.emit("ADD $%d, %s", runBytes, skip)
	t.beginRun()
	t.label("second_half")
	half(steps / 2)
	t.finishRun("last")
	t.emit("ADD $%d, %s", blockSteps*cacheLine, w0)
	t.emit("MOVD %d(%s), %s", shapeBlockBytes, shape, temp)
	for row := range gpr(t.rows) {
		t.emit("ADD %s, %s", temp, x0+row)
	}
}

// runWord loads one of the current run's words for a row.
func (t tile) runWord(row, word int) vec {
	v := factor0 + vec(row%2)
	t.emit("ADD %s, %s, %s", skip, x0+gpr(row), temp)
	t.emit("FMOVS %d(%s), F%d", 4*word, temp, v)
	return v
}

func (t tile) beginRun() {
	for row := range t.rows {
		start := t.runWord(row, 0)
		t.encode(saddlp, start, start)
		for i := range vec(rowVectors) {
			t.emit("VDUP V%d.S[0], V%d.S4", start, t.sums(0, row)+i)
		}
	}
}

func (t tile) codedStep(step int) {
	t.load(weight0, rowVectors, w0, step*cacheLine)
	for row := range t.rows {
		factors := t.factor(row, step)
		for i := range vec(rowVectors) {
			t.encode(sdot, t.sums(0, row)+i, weight0+i, factors)
		}
	}
}

// finishRun adds a run's sums to the totals, and leaves those in the registers too.
func (t tile) finishRun(label string) {
	t.widen(f16, termsAt, 0)
	for row := range t.rows {
		scale := t.runWord(row, 1)
		for i := range vec(rowVectors) {
			sum := t.sums(0, row) + i
			t.encode(scvtf, sum, sum)
			t.encode(fmul, spare, sum, weight0+i)
			t.emit("FMOVQ %d(%s), F%d", int(sum-sum0)*vectorBytes, totals, sum)
			t.encode(fmlaOne, sum, spare, scale)
		}
	}
	t.emit("MOVD %d(%s), %s", shapeOffsets, shape, temp)
	t.emit("CBZ %s, %s_scaled", temp, label)
	t.widen(f16, termsAt, halvesBytes)
	for row := range t.rows {
		inputs := t.runWord(row, 2)
		for i := range vec(rowVectors) {
			t.encode(fmlaOne, t.sums(0, row)+i, weight0+i, inputs)
		}
	}
	t.label(label + "_scaled")
	t.store(sum0, t.rows*rowVectors, totals, 0)
}

func (a *assembler) coded() {
	for rows := 1; rows <= tileRows; rows++ {
		a.matmulCoded(rows)
	}
	for bits := 2; bits <= 6; bits++ {
		a.unpackCodes(bits)
	}
}

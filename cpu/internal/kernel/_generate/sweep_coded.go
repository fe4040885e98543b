package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These repeat constants of package kernel.
const (
	codedBlockRows = 4
	// keptBlocks blocks of codes wait in the cache at once. Each has its steps, and then the
	// scales and the offsets of each run.
	keptBlocks, keptBlockBytes = 6, (blockSteps + 4) * vectorsBytes
)

func shapeField(offset int) Mem { return at(param("shape"), offset) }

// run is the steps from to to-1 of a block of codes, which go into one integer sum. Codes are
// unsigned here. Offsets make up for that where there are any, and otherwise the sums' start does.
type run struct {
	from, to int
	offsets  bool
}

// word returns the offset of one of the run's words in a block of activations.
func (u run) word(offset int) int { return blockInputs + u.from/(blockSteps/2)*runBytes + offset }

// terms returns the offset of the run's scales in a kept block.
func (u run) terms() int { return (blockSteps + u.from/(blockSteps/2)*2) * vectorsBytes }

func (u run) begin(r row) {
	if u.offsets {
		r.sums.clear()
		return
	}
	VBROADCASTSS(r.x.Offset(u.word(runUnsigned)), r.sums[0])
	VMOVAPS(r.sums[0], r.sums[1])
	VMOVAPS(r.sums[0], r.sums[2])
}

// eachShape emits body for each way to cut a block into runs, and runs the one for the parameter shape.
func eachShape(prefix string, body func(prefix string, runs []run)) {
	shapes := func(prefix string, offsets bool) {
		CMPQ(shapeField(shapeTwoRuns), Imm(0))
		JNE(LabelRef(prefix + "two"))
		body(prefix+"one_", []run{{0, blockSteps, offsets}})
		JMP(LabelRef(prefix + "done"))
		Label(prefix + "two")
		body(prefix+"two_", []run{{0, blockSteps / 2, offsets}, {blockSteps / 2, blockSteps, offsets}})
		Label(prefix + "done")
	}
	CMPQ(shapeField(shapeOffsets), Imm(0))
	JNE(LabelRef(prefix + "offsets"))
	shapes(prefix+"plain_", false)
	JMP(LabelRef(prefix + "done"))
	Label(prefix + "offsets")
	shapes(prefix+"offsets_", true)
	Label(prefix + "done")
}

// sweepCoded multiplies bytes by coded panels of any width.
func sweepCoded() {
	newSweep("sweepCoded", func(s *sweep) {
		// left counts the section's blocks. The kept ones end at end, and their inputs start at first.
		header, left, first, end := AllocLocal(8), AllocLocal(8), AllocLocal(8), AllocLocal(8)
		set := func(dst, src Mem) {
			v := GP64()
			MOVQ(src, v)
			MOVQ(v, dst)
		}
		MOVQ(U32(0), left)
		Label("chunk")
		MOVQ(s.x, first)
		set(end, place("unpacked"))
		Label("block")
		CMPQ(left, Imm(0))
		JNE(LabelRef("in_section"))
		MOVQ(s.w.base, header)
		ADDQ(shapeField(shapeHeader), s.w.base)
		set(left, shapeField(shapeBlocks))
		DECQ(place("sections"))
		Label("in_section")
		s.unpackCodes()
		s.codedSingles(header, end)
		ADDQ(shapeField(shapeBlockBytes), s.x)
		ADDQ(U32(keptBlockBytes), end)
		DECQ(left)

		remain := func() {
			v := param("sections")
			ORQ(left, v)
		}
		remain()
		JZ(LabelRef("full"))
		limit := param("unpacked")
		ADDQ(U32(keptBlocks*keptBlockBytes), limit)
		CMPQ(end, limit)
		JB(LabelRef("block"))
		Label("full")
		unlessZero("blocks", "multiplied", func() { s.codedBlocks(first, end) })
		remain()
		JNZ(LabelRef("chunk"))
	})
}

// unpackCodes sets the weights to the next block's codes.
func (s *sweep) unpackCodes() {
	s.prefetchWindow("prefetch", "unpackPace")
	choose("", "bits", []int{4, 5, 6, 8, 3, 2}, func(_ string, bits int) {
		masks := map[int]reg.VecVirtual{}
		for panel := range blockPanels {
			codes(bits).unpack512(&s.weights[panel], s.w.at(panel, 0), masks)
		}
		ADDQ(U32(bits*cacheLine), s.w.base)
		JMP(LabelRef("unpacked"))
	})
	Label("unpacked")
}

// codedSingles keeps the unpacked block at end, and runs the single rows past it.
func (s *sweep) codedSingles(header, end Mem) {
	kept, terms := GP64(), panelSet{GP64(), s.w.gaps}
	MOVQ(end, kept)
	MOVQ(header, terms.base)
	unlessZero("blocks", "kept", func() { s.keep(at(kept, 0)) })
	eachShape("single_", func(prefix string, runs []run) {
		for i, u := range runs {
			if i > 0 {
				ADDQ(shapeField(shapeSecond), terms.base)
			}
			// No registers are left for the offsets.
			scales, offsets := u.widenTerms(terms, at(kept, u.terms())), at(kept, u.terms()+vectorsBytes)
			s.eachSingle(fmt.Sprint(prefix, i), func(r row) {
				u.begin(r)
				for step := u.from; step < u.to; step++ {
					r.add(VPDPBUSD, 4*step, s.step(step))
				}
				if r.total(scales, u.word(runScale)); u.offsets {
					inputs := zmm.splat(r.x.Offset(u.word(runTotal)))
					for panel, sum := range r.sums {
						VFMADD231PS(offsets.Offset(panel*cacheLine), inputs, sum)
					}
				}
				r.sums.store(r.totals)
			})
		}
	})
}

// widenTerms stores a run's scales at dst, and its offsets after them. It returns the scales.
func (u run) widenTerms(src panelSet, dst Mem) vectors {
	scales := newVectors()
	for panel, scale := range scales {
		VCVTPH2PS(src.at(panel, 0), scale)
	}
	if scales.store(dst); !u.offsets {
		return scales
	}
	// The lowest code's magnitude is a power of two, and so only an exponent.
	half, offsets := ZMM(), newVectors()
	VPBROADCASTD(place("bits"), half)
	VPADDD_BCST(bits("half_exponent", 126), half, half)
	VPSLLD(Imm(23), half, half)
	for panel, offset := range offsets {
		VCVTPH2PS(src.at(panel, halvesBytes), offset)
		VFNMADD231PS(half, scales[panel], offset)
	}
	offsets.store(dst.Offset(vectorsBytes))
	return scales
}

// codedBlocks runs the blocks of rows through the kept codes, with their totals in registers.
func (s *sweep) codedBlocks(first, end Mem) {
	eachShape("blocks_", func(prefix string, runs []run) {
		start := GP64()
		MOVQ(first, start)
		s.eachBlock(prefix+"block", codedBlockRows, start, func(x matrix, rows []row) {
			w, totals := param("unpacked"), make([]vectors, len(rows))
			for i, r := range rows {
				totals[i] = loadVectors(r.totals)
			}
			Label(prefix + "kept")
			s.prefetchWindow(prefix+"prefetch", "blockPace")
			s.prefetchOutput(prefix + "output")
			for _, u := range runs {
				u.addToBlock(rows, totals, w)
			}
			x.advance(blockInputs + len(runs)*runBytes)
			ADDQ(U32(keptBlockBytes), w)
			CMPQ(w, end)
			JB(LabelRef(prefix + "kept"))
			for i, r := range rows {
				totals[i].store(r.totals)
			}
		})
	})
}

// addToBlock adds the run of the kept block at w to the rows' totals.
func (u run) addToBlock(rows []row, totals []vectors, w reg.Register) {
	for _, r := range rows {
		u.begin(r)
	}
	addSteps(rows, VPDPBUSD, w, u.from, u.to)
	scales := loadVectors(at(w, u.terms()))
	for i, r := range rows {
		scale := r.scale(scales, u.word(runScale))
		for panel, sum := range r.sums {
			VFMADD231PS(sum, scale, totals[i][panel])
		}
	}
	if !u.offsets {
		return
	}
	offsets := loadVectors(at(w, u.terms()+vectorsBytes))
	for i, r := range rows {
		inputs := zmm.splat(r.x.Offset(u.word(runTotal)))
		for panel, offset := range offsets {
			VFMADD231PS(offset, inputs, totals[i][panel])
		}
	}
}

// unpack512 sets weights to the codes of the block at src, as unsigned bytes. masks holds
// the byte masks that are in registers already, as loads are scarcer than those.
func (c codes) unpack512(weights *[blockSteps]reg.VecVirtual, src Mem, masks map[int]reg.VecVirtual) {
	held := func(mask int) reg.VecVirtual {
		if masks[mask] == nil {
			masks[mask] = zmm.fetch(byteMask(mask))
		}
		return masks[mask]
	}
	for line := range c.lines() {
		VMOVUPS(src.Offset(line*cacheLine), weights[line])
	}
	// The lines are masked last, when the other steps have taken their high bits.
	for step := blockSteps - 1; step >= 0; step-- {
		v := weights[step]
		if c == signed {
			VPXORD(held(0x80), v, v)
			continue
		}
		for i, p := range c.pieces(step) {
			moved, mask := ZMM(), held((1<<p.width-1)<<p.to)
			switch {
			case p.from > p.to:
				VPSRLW(Imm(uint64(p.from-p.to)), weights[p.line], moved)
			case p.from < p.to:
				VPSLLW(Imm(uint64(p.to-p.from)), weights[p.line], moved)
			default:
				moved = weights[p.line]
			}
			if i == 0 {
				VPANDD(mask, moved, v)
			} else {
				VPTERNLOGD(Imm(orMasked), mask, moved, v)
			}
		}
	}
}

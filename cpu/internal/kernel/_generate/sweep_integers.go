package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// sweepIntegers multiplies int16s by weights in groups of [groupInputs]. A section is a group.
func sweepIntegers(f format) {
	const quarters, quarterBytes = groupInputs / 2 / blockSteps, blockSteps * vectorsBytes
	newSweep("sweep"+f.name, func(s *sweep) {
		Label("group")
		first := clone(s.x)
		for i := range quarters {
			label, last := fmt.Sprint("quarter", i), i == quarters-1
			s.prefetchWindow(label+"_prefetch", "unpackPace")
			var nibbles [2]reg.VecVirtual
			if f == i12 {
				nibbles = [...]reg.VecVirtual{zmm.fetch(lowNibble()), zmm.fetch(bits("second_nibble", 0x00f000f0))}
			}
			for panel := range blockPanels {
				f.unpack512(&s.weights[panel], s.w.at(panel, 0), nibbles)
			}
			ADDQ(U32(blockSteps*f.stepBytes()), s.w.base)
			var scales vectors
			if last {
				order := bfloat16Order()
				for panel := range scales {
					scales[panel] = bf16.widen512(s.w.at(panel, 0), order)
				}
			}
			unlessZero("blocks", label+"_kept", func() {
				dst := at(param("unpacked"), i*quarterBytes)
				if s.keep(dst); last {
					scales.store(dst.Offset(quarterBytes))
				}
			})
			s.eachSingle(label, func(r row) {
				// Between quarters, a row's sums wait behind its totals.
				stored := r.totals.Offset(vectorsBytes)
				if i == 0 {
					r.sums.clear()
				} else {
					r.sums = loadVectors(stored)
				}
				for step := range blockSteps {
					r.add(VPDPWSSD, 4*step, s.step(step))
				}
				if last {
					r.total(scales, 4*blockSteps)
					stored = r.totals
				}
				r.sums.store(stored)
			})
			ADDQ(Imm(4*blockSteps), s.x)
		}
		ADDQ(Imm(halvesBytes), s.w.base)
		ADDQ(Imm(4), s.x)
		s.integerBlocks(first)
		DECQ(place("sections"))
		JNZ(LabelRef("group"))
	})
}

// integerBlocks runs the blocks through the unpacked group, whose inputs start at first.
func (s *sweep) integerBlocks(first reg.Register) {
	s.eachBlock("block", blockRows, first, func(x matrix, rows []row) {
		for _, r := range rows {
			r.sums.clear()
		}
		w, turns := param("unpacked"), AllocLocal(8)
		MOVQ(U32(groupInputs/2/blockSteps), turns)
		s.prefetchOutput("output")
		Label("turn")
		s.prefetchWindow("prefetch", "blockPace")
		addSteps(rows, VPDPWSSD, w, 0, blockSteps)
		x.advance(4 * blockSteps)
		ADDQ(U32(blockSteps*vectorsBytes), w)
		DECQ(turns)
		JNZ(LabelRef("turn"))
		scales := loadVectors(at(w, 0))
		for _, r := range rows {
			r.total(scales, 0)
			r.sums.store(r.totals)
		}
	})
}

// unpack512 sets weights to the int16s of the steps at src. For i12, nibbles masks the lowest two of each.
func (f format) unpack512(weights *[blockSteps]reg.VecVirtual, src Mem, nibbles [2]reg.VecVirtual) {
	for step, v := range weights {
		switch {
		case f == i8:
			VPMOVSXBW(src.Offset(step*f.stepBytes()), v)
		case f == i16:
			VMOVUPS(src.Offset(step*f.stepBytes()), v)
		case step%4 < 3:
			VMOVUPS(src.Offset((step/4*3+step%4)*cacheLine), v)
		default:
			lines, middle := weights[step-3:step], ZMM()
			VPSLLW(Imm(12), lines[0], v)
			VPSRAW(Imm(4), v, v)
			VPSLLW(Imm(4), lines[1], middle)
			VPTERNLOGD(Imm(orMasked), nibbles[1], middle, v)
			VPTERNLOGD(Imm(orMasked), nibbles[0], lines[2], v)
			for _, line := range lines {
				VPSRAW(Imm(4), line, line)
			}
		}
	}
}

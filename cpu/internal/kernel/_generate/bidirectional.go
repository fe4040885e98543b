package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// bidirectional writes the kernels of Attend, in which each query is a column of a panel.
func bidirectional(w width) {
	keyProduct(w)
	valueProduct(w)
	columnSoftmax(w)
}

// product holds the sums of some rows against some panels, by row and then by vector.
type product struct {
	width
	sums [][]reg.VecVirtual
}

// eachProduct emits a kernel for every shape. body leaves the sums that go to the panels at out.
func eachProduct(w width, name, more string, body func(prefix string, p product)) {
	function(w.name(name), "func(out *float32, outGap int, x *float32, xStride, rows int, w *float32, wGap, panels, k int"+more+")")
	rows, panels := tileRows, 1
	if w == zmm {
		rows, panels = blockRows, blockPanels
	}
	choose("", "panels", upTo(panels), func(prefix string, panels int) {
		choose(prefix, "rows", upTo(rows), func(prefix string, rows int) {
			p := product{w, make([][]reg.VecVirtual, rows)}
			for i := range rows * panels * panelCols / int(w) {
				p.sums[i%rows] = append(p.sums[i%rows], w.vector())
			}
			body(prefix, p)
			p.eachOutput(func(sum reg.VecVirtual, _ int, place Mem) { VMOVUPS(sum, place) })
			leave()
		})
	})
}

// panels addresses the parameter name, whose panels are nameGap bytes apart.
func (p product) panels(name string) matrix {
	return strided(param(name), param(name+"Gap"), len(p.sums[0])*int(p.width)/panelCols)
}

// in returns the place of a row's vector in some panels.
func (p product) in(panels matrix, row, vector int) Mem {
	col := vector * int(p.width)
	return panels.at(col/panelCols, row*cacheLine+4*(col%panelCols))
}

func (p product) eachOutput(do func(sum reg.VecVirtual, vector int, place Mem)) {
	out := p.panels("out")
	for row, sums := range p.sums {
		for vector, sum := range sums {
			do(sum, vector, p.in(out, row, vector))
		}
	}
}

// step adds row k of the panels, times each row's factor.
func (p product) step(w matrix, k int, factor func(row int) Mem) {
	var weights []reg.VecVirtual
	for vector := range p.sums[0] {
		weights = append(weights, p.copyOf(p.in(w, k, vector)))
	}
	for row, sums := range p.sums {
		f := p.splat(factor(row))
		for vector, sum := range sums {
			VFMADD231PS(weights[vector], f, sum)
		}
	}
}

// keyProduct sets out to x·w.
func keyProduct(w width) {
	eachProduct(w, "keyProduct", "", func(prefix string, p product) {
		for _, sums := range p.sums {
			for _, sum := range sums {
				zero(sum)
			}
		}
		x, panels, n := newMatrix("x", len(p.sums)), p.panels("w"), param("k")
		steps := func(label string, count int) {
			countDown(prefix+label, n, count, func() {
				for k := range count {
					p.step(panels, k, func(row int) Mem { return x.at(row, 4*k) })
				}
				x.advance(4 * count)
				panels.advance(count * cacheLine)
			})
		}
		if len(p.sums) == map[width]int{ymm: tileRows, zmm: blockRows}[w] {
			steps("unrolled", 4)
		}
		steps("single", 1)
	})
}

// valueProduct multiplies each column of out by its factor, and adds xᵀ·w. It prefetches a line
// from each of k rows at ahead.
func valueProduct(w width) {
	eachProduct(w, "valueProduct", ", factors, ahead *float32, aheadStride int", func(prefix string, p product) {
		factors := param("factors")
		p.eachOutput(func(sum reg.VecVirtual, vector int, place Mem) {
			VMOVUPS(place, sum)
			VMULPS(at(factors, 4*vector*int(w)), sum, sum)
		})
		x, ahead, stride, panels := param("x"), param("ahead"), param("xStride"), p.panels("w")
		pace := param("aheadStride")
		SHLQ(Imm(2), pace)
		SHLQ(Imm(2), stride)
		countDown(prefix+"step", param("k"), 1, func() {
			PREFETCHT1(at(ahead, 0))
			ADDQ(pace, ahead)
			p.step(panels, 0, func(row int) Mem { return at(x, 4*row) })
			ADDQ(stride, x)
			panels.advance(cacheLine)
		})
	})
}

// columnSoftmax raises the peaks to the n rows of a panel, and replaces those by exp(x - peak).
// It sets the factors to exp(old peak - peak), and the totals to total·factor plus the rows.
func columnSoftmax(w width) {
	function(w.name("columnSoftmax"), "func(x *float32, n int, peaks, totals, factors *float32)")
	expMinus := w.expMinus()
	for offset := 0; offset < cacheLine; offset += 4 * int(w) {
		eachBatch := func(label string, body func(rows []Mem)) {
			x, n := param("x"), param("n")
			for _, size := range []int{expBatch, 1} {
				countDown(fmt.Sprint(label, offset, "_", size), n, size, func() {
					var rows []Mem
					for i := range size {
						rows = append(rows, at(x, i*cacheLine+offset))
					}
					body(rows)
					ADDQ(U32(size*cacheLine), x)
				})
			}
		}
		peaks, totals := at(param("peaks"), offset), at(param("totals"), offset)
		peak, total := w.copyOf(peaks), w.vector()
		eachBatch("peak", func(rows []Mem) {
			highest := w.copyOf(rows[0])
			for _, row := range rows[1:] {
				VMAXPS(row, highest, highest)
			}
			VMAXPS(highest, peak, peak)
		})
		weigh := func(rows []Mem) (weights []reg.VecVirtual) {
			for i, row := range rows {
				weights = append(weights, w.vector())
				VSUBPS(row, peak, weights[i])
			}
			expMinus(weights)
			return weights
		}
		factor := weigh([]Mem{peaks})[0]
		VMOVUPS(factor, at(param("factors"), offset))
		VMULPS(totals, factor, total)
		VMOVUPS(peak, peaks)
		eachBatch("exp", func(rows []Mem) {
			for i, weight := range weigh(rows) {
				VADDPS(weight, total, total)
				VMOVUPS(weight, rows[i])
			}
		})
		VMOVUPS(total, totals)
	}
	leave()
}

// Command generate writes the AVX2 kernels of package kernel. It is a module of
// its own, which keeps avo out of the product's requirements.
package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func main() {
	for _, f := range []format{bf16, f16, f32, i8} {
		for rows := 1; rows <= tileRows; rows++ {
			matmul(f, rows)
			if panels := tileRows / max(rows, 2); panels > 1 {
				wide(f, rows, panels)
			}
		}
	}
	for _, f := range []format{f16, f32} {
		for rows := 1; rows <= tileRows; rows++ {
			scores(f, rows)
			values(f, rows)
		}
	}
	for _, f := range []format{bf16, f16, f32} {
		quantizeGroup(f)
	}
	quantizeRow()
	elementwise()
	probes()
	Generate()
}

// function starts a kernel. No kernel keeps a pointer that it is given.
func function(name, signature string) {
	TEXT(name, NOSPLIT, signature)
	Pragma("noescape")
}

// leave ends a kernel. Dirty upper halves would slow the SSE code that Go emits.
func leave() {
	VZEROUPPER()
	RET()
}

func param(name string) reg.Register { return Load(Param(name), GP64()) }

func at(base reg.Register, offset int) Mem { return Mem{Base: base, Disp: offset} }

func clone(r reg.Register) reg.Register {
	c := GP64()
	MOVQ(r, c)
	return c
}

func zero(v reg.VecVirtual) { VXORPS(v, v, v) }

// countDown emits body for as long as n is at least step, and takes step off n
// each time.
func countDown(label string, n reg.Register, step int, body func()) {
	CMPQ(n, Imm(uint64(step)))
	JL(LabelRef(label + "_done"))
	Label(label)
	body()
	SUBQ(Imm(uint64(step)), n)
	CMPQ(n, Imm(uint64(step)))
	JGE(LabelRef(label))
	Label(label + "_done")
}

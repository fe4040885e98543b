// Command generate writes the x86-64 kernels of package kernel. It is a module of
// its own, which keeps avo out of the product's requirements.
package main

import (
	"flag"
	"fmt"
	"log"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func main() {
	isa := flag.String("isa", "avx2", "the instruction set: avx2 or avx512")
	flag.Parse()
	emit, ok := map[string]func(){"avx2": avx2, "avx512": avx512}[*isa]
	if !ok {
		log.Fatalf("no instruction set %q", *isa)
	}
	emit()
	Generate()
}

func avx2() {
	for _, f := range []format{bf16, f16, f32, i8, i12, i16} {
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
		quantizeGroup(f, i8)
		quantizeGroup(f, i12)
		quantizeGroup(f, i16)
		searchBlock(f)
		delta(ymm, f)
	}
	quantizeRow()
	unpackI12()
	shared(tileRows - 1)
	shared(tileRows)
	coded()
	transpose(2)
	transpose(4)
	elementwise()
	bidirectional(ymm)
	probes()
}

func avx512() {
	for _, f := range []format{bf16, f16, f32} {
		matmul512(f)
	}
	for _, f := range []format{i8, i12, i16} {
		sweepIntegers(f)
	}
	sweepCoded()
	for _, f := range []format{f16, f32} {
		scores512(f)
		values512(f)
	}
	delta(zmm, f32)
	mulAdd(zmm)
	layerNorm(zmm)
	bidirectional(zmm)
	gates(zmm)
	softmax(zmm)
	burn512()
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

// choose emits body for each of the values, and runs the one that the parameter
// name equals, or else the last. A body must not run on into the next. It is
// given a prefix for its labels.
func choose(prefix, name string, values []int, body func(prefix string, value int)) {
	label := func(value int) string { return fmt.Sprint(prefix, name, value, "_") }
	n, last := param(name), len(values)-1
	for _, value := range values[:last] {
		CMPQ(n, Imm(uint64(value)))
		JE(LabelRef(label(value)))
	}
	body(label(values[last]), values[last])
	for _, value := range values[:last] {
		Label(label(value))
		body(label(value), value)
	}
}

func upTo(n int) (values []int) {
	for i := range n {
		values = append(values, i+1)
	}
	return values
}

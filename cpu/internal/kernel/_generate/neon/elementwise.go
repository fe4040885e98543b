package main

import "math"

const lanes = 4

// The registers of exp's constants. taylor0 is the first of terms.
const (
	expMin, expMax, expRound, log2E, ln2High, ln2Low, taylor0 vec = 16, 17, 18, 19, 20, 21, 22

	terms = 7
)

// elementwise writes kernels whose n is a multiple of lanes, and the probes.
func (a *assembler) elementwise() {
	a.largest()
	a.expSum()
	a.mulAdd()
	a.addReLU()
	a.swiGLU()
	a.glu()
	a.sigmoidGate()
	a.gelu()
	a.scale()
	a.blend()
	a.moments()
	a.normalize()
	a.scan()
	a.burn()
}

func (a *assembler) constant(v vec, value float64) { a.splat(v, math.Float32bits(float32(value))) }

// broadcast sets every lane of v to a parameter.
func (a *assembler) broadcast(name string, v vec) {
	a.emit("FMOVS %s, F%d", a.operands[name], v)
	a.emit("VDUP V%d.S[0], V%[1]d.S4", v)
}

func (a *assembler) prepareExp() {
	// Few enough bits that a multiple of it is exact.
	const high = 0x1.62ep-1
	a.constant(expMin, -88)
	a.constant(expMax, 88)
	// Adding this rounds to a whole number, and leaves it, biased as an
	// exponent, in the low bits.
	a.constant(expRound, 0x1.8p23+127)
	a.constant(log2E, math.Log2E)
	a.constant(ln2High, high)
	a.constant(ln2Low, math.Ln2-high)
	for i := range terms {
		a.constant(taylor0+vec(i), 1/math.Gamma(float64(i+1)))
	}
}

// exp replaces x by eˣ, as 2ⁿ·eʳ with |r| ≤ ln(2)/2. It gives exactly zero from
// -88 down, and e⁸⁸ from 88 up. It overwrites v12 to v15.
func (a *assembler) exp(x vec) {
	const power, n vec = 12, 13
	a.encode(fmax, x, x, expMin)
	a.encode(fmin, x, x, expMax)
	a.move(power, expRound)
	a.emit("VFMLA V%d.S4, V%d.S4, V%d.S4", log2E, x, power)
	a.encode(fsub, n, power, expRound)
	a.emit("VSHL $23, V%d.S4, V%[1]d.S4", power)
	a.emit("VFMLS V%d.S4, V%d.S4, V%d.S4", ln2High, n, x)
	a.emit("VFMLS V%d.S4, V%d.S4, V%d.S4", ln2Low, n, x)
	a.encode(fmul, x, a.polynomial(x, taylor0, terms), power)
}

// polynomial evaluates the n terms in the registers from first on, the constant one first.
// It returns which of v14 and v15 holds the result, and overwrites both.
func (a *assembler) polynomial(x, first, n vec) vec {
	sum := first + n - 1
	for i := n - 2; i >= 0; i-- {
		next := 14 + i%2
		a.move(next, first+i)
		a.emit("VFMLA V%d.S4, V%d.S4, V%d.S4", sum, x, next)
		sum = next
	}
	return sum
}

// eachVector emits body over the parameter n's count of elements.
func (a *assembler) eachVector(body func()) {
	a.param("n", count)
	a.countDown("vector", count, lanes, body)
}

func (a *assembler) next(v vec, from gpr) { a.emit("FMOVQ.P %d(%s), F%d", vectorBytes, from, v) }

func (a *assembler) largest() {
	const peak, v vec = 0, 1
	a.function("largest", "(x *float32, n int) (peak float32)", 0)
	a.param("x", x0)
	a.constant(peak, math.Inf(-1))
	a.eachVector(func() {
		a.next(v, x0)
		a.encode(fmax, peak, peak, v)
	})
	a.encode(fmaxv, peak, peak)
	a.emit("FMOVS F%d, %s", peak, a.operands["peak"])
	a.emit("RET")
}

// expSum replaces x by exp(x - peak), and adds those up in a fixed order.
func (a *assembler) expSum() {
	const peak, sum, v vec = 0, 1, 2
	a.function("expSum", "(x *float32, n int, peak float32) (sum float32)", 0)
	a.param("x", x0)
	a.broadcast("peak", peak)
	a.zero(sum)
	a.prepareExp()
	a.eachVector(func() {
		a.emit("FMOVQ (%s), F%d", x0, v)
		a.encode(fsub, v, v, peak)
		a.exp(v)
		a.encode(fadd, sum, sum, v)
		a.emit("FMOVQ.P F%d, %d(%s)", v, vectorBytes, x0)
	})
	a.returnSum("sum", sum)
	a.emit("RET")
}

// returnSum sets a result to the sum of v's lanes.
func (a *assembler) returnSum(name string, v vec) {
	a.encode(faddp, v, v, v)
	a.encode(faddp, v, v, v)
	a.emit("FMOVS F%d, %s", v, a.operands[name])
}

// accumulate ends a kernel whose first two parameters are sums and x. body adds to a
// vector of the first.
func (a *assembler) accumulate(body func(sum, x vec)) {
	const sum, x vec = 0, 1
	a.param("sums", out)
	a.param("x", x0)
	a.eachVector(func() {
		a.emit("FMOVQ (%s), F%d", out, sum)
		a.next(x, x0)
		body(sum, x)
		a.emit("FMOVQ.P F%d, %d(%s)", sum, vectorBytes, out)
	})
	a.emit("RET")
}

func (a *assembler) mulAdd() {
	const y vec = 2
	a.function("mulAdd", "(sums, x, y *float32, n int)", 0)
	a.param("y", x0+1)
	a.accumulate(func(sum, x vec) {
		a.next(y, x0+1)
		a.emit("VFMLA V%d.S4, V%d.S4, V%d.S4", y, x, sum)
	})
}

func (a *assembler) addReLU() {
	const factor, floor vec = 2, 3
	a.function("addReLU", "(sums, x *float32, n int, a float32)", 0)
	a.broadcast("a", factor)
	a.constant(floor, 0)
	a.accumulate(func(sum, x vec) {
		a.encode(fmax, x, x, floor)
		a.emit("VFMLA V%d.S4, V%d.S4, V%d.S4", factor, x, sum)
	})
}

// gated ends a kernel whose parameters are out, gate and one more array. body turns a
// vector of each into the result, which it leaves in the first.
func (a *assembler) gated(other string, body func(gate, other vec)) {
	a.prepareExp()
	a.mapped(func() { body(0, 1) }, "gate", other)
}

// timesSigmoid sets dst to x·sigmoid(logit). It overwrites v2, and what exp does.
func (a *assembler) timesSigmoid(dst, x, logit vec) {
	const divisor, one vec = 2, taylor0
	a.encode(fneg, divisor, logit)
	a.exp(divisor)
	a.encode(fadd, divisor, divisor, one)
	a.encode(fdiv, dst, x, divisor)
}

func (a *assembler) swiGLU() {
	a.function("swiGLU", "(out, gate, up *float32, n int)", 0)
	a.gated("up", func(gate, up vec) {
		a.timesSigmoid(gate, gate, gate)
		a.encode(fmul, gate, gate, up)
	})
}

func (a *assembler) glu() {
	const logit, linear, cubic, limit, floor, shift vec = 3, 4, 5, 6, 7, 8
	a.function("glu", "(out, gate, up *float32, n int, linear, cubic, limit, floor, shift float32)", 0)
	for i, name := range []string{"linear", "cubic", "limit", "floor", "shift"} {
		a.broadcast(name, linear+vec(i))
	}
	a.gated("up", func(gate, up vec) {
		a.encode(fmin, gate, gate, limit)
		a.encode(fmin, up, up, limit)
		a.encode(fmax, up, up, floor)
		a.encode(fadd, up, up, shift)
		a.encode(fmul, logit, cubic, gate)
		a.encode(fmul, logit, logit, gate)
		a.encode(fadd, logit, logit, linear)
		a.encode(fmul, logit, logit, gate)
		a.timesSigmoid(gate, gate, logit)
		a.encode(fmul, gate, gate, up)
	})
}

func (a *assembler) sigmoidGate() {
	a.function("sigmoidGate", "(out, gate, x *float32, n int)", 0)
	a.gated("x", func(gate, x vec) { a.timesSigmoid(gate, x, gate) })
}

// scan reads streams of n bytes that lie end to end, a line from each in turn. It prefetches
// that many bytes ahead in each.
func (a *assembler) scan() {
	const seen, line = vec(0), vec(4)
	const data, next, distance, streams = x0, x0 + 1, x0 + 2, x0 + 3
	a.function("scan", "(data *byte, streams, n, ahead int) (nonzero bool)", 0)
	a.param("data", data)
	a.param("n", gap)
	a.param("n", count)
	a.param("ahead", distance)
	for i := range vec(4) {
		a.zero(seen + i)
	}
	or := func(dst, src vec) { a.emit("VORR V%d.B16, V%d.B16, V%[2]d.B16", src, dst) }
	a.countDown("line", count, cacheLine, func() {
		a.emit("MOVD %s, %s", data, next)
		a.param("streams", streams)
		a.countDown("stream", streams, 1, func() {
			a.emit("ADD %s, %s, %s", distance, next, temp)
			a.emit("PRFM (%s), PLDL1KEEP", temp)
			a.load(line, 4, next, 0)
			a.emit("ADD %s, %s", gap, next)
			for i := range vec(4) {
				or(seen+i, line+i)
			}
		})
		a.emit("ADD $%d, %s", cacheLine, data)
	})
	for i := range vec(3) {
		or(seen, seen+i+1)
	}
	a.emit("VMOV V%d.D[0], %s", seen, temp)
	a.emit("VMOV V%d.D[1], %s", seen, count)
	a.emit("ORR %s, %s", count, temp)
	a.emit("CMP $0, %s", temp)
	a.emit("CSET NE, %s", temp)
	a.emit("MOVB %s, %s", temp, a.operands["nonzero"])
	a.emit("RET")
}

// burn runs n rounds of a full tile's FMAs, without loads.
func (a *assembler) burn() {
	t := tile{a, f32, tileRows, 1}
	a.function("burn", "(n int)", 0)
	t.clear()
	a.constant(factor0, 1)
	a.param("n", count)
	a.countDown("round", count, 1, func() {
		for sum := sum0; sum < t.sums(1, 0); sum++ {
			a.encode(fmlaOne, sum, factor0, factor0)
		}
	})
	a.emit("RET")
}

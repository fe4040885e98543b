package main

// geluTerms repeats a constant of package kernel.
const geluTerms = 7

// mapped ends a kernel that sets the parameter out from some arrays. body finds a vector
// of each in v0 and the registers after it, and leaves the result in v0.
func (a *assembler) mapped(body func(), arrays ...string) {
	a.param("out", out)
	for i, name := range arrays {
		a.param(name, x0+gpr(i))
	}
	a.eachVector(func() {
		for i := range arrays {
			a.next(vec(i), x0+gpr(i))
		}
		body()
		a.emit("FMOVQ.P F0, %d(%s)", vectorBytes, out)
	})
	a.emit("RET")
}

func (a *assembler) scale() {
	const x, factor vec = 0, 1
	a.function("scale", "(out, x *float32, n int, a float32)", 0)
	a.broadcast("a", factor)
	a.mapped(func() { a.encode(fmul, x, x, factor) }, "x")
}

func (a *assembler) blend() {
	const x, y, factor vec = 0, 1, 2
	a.function("blend", "(out, x, y *float32, n int, a float32)", 0)
	a.broadcast("a", factor)
	a.mapped(func() { a.emit("VFMLA V%d.S4, V%d.S4, V%d.S4", factor, y, x) }, "x", "y")
}

// gelu multiplies x by the sigmoid of an odd polynomial of x.
func (a *assembler) gelu() {
	const x, square, limit, term0 vec = 0, 1, 3, 4
	a.function("gelu", "(out, x, terms *float32, n int)", 0)
	a.param("terms", x0)
	for i := range vec(geluTerms) {
		a.emit("VLD1R.P 4(%s), [V%d.S4]", x0, term0+i)
	}
	a.constant(limit, 100) // Infinity times a term of zero would be NaN.
	a.prepareExp()
	a.mapped(func() {
		a.encode(fmul, square, x, x)
		a.encode(fmin, square, square, limit)
		a.encode(fmul, square, a.polynomial(square, term0, geluTerms), x)
		a.timesSigmoid(x, x, square)
	}, "x")
}

// moments adds up x - centre, and the squares of that.
func (a *assembler) moments() {
	const v, centre, sum, squares vec = 0, 1, 2, 3
	a.function("moments", "(x *float32, n int, centre float32) (sum, squares float32)", 0)
	a.param("x", x0)
	a.broadcast("centre", centre)
	a.zero(sum)
	a.zero(squares)
	a.eachVector(func() {
		a.next(v, x0)
		a.encode(fsub, v, v, centre)
		a.encode(fadd, sum, sum, v)
		a.emit("VFMLA V%d.S4, V%[1]d.S4, V%d.S4", v, squares)
	})
	a.returnSum("sum", sum)
	a.returnSum("squares", squares)
	a.emit("RET")
}

// normalize sets out to bias + weight·factor·(x - rough - rest).
func (a *assembler) normalize() {
	const bias, x, weight, rough, rest, factor vec = 0, 1, 2, 3, 4, 5
	a.function("normalize", "(out, x, weight, bias *float32, n int, rough, rest, factor float32)", 0)
	for i, name := range []string{"rough", "rest", "factor"} {
		a.broadcast(name, rough+vec(i))
	}
	a.mapped(func() {
		a.encode(fsub, x, x, rough)
		a.encode(fsub, x, x, rest)
		a.encode(fmul, x, x, factor)
		a.emit("VFMLA V%d.S4, V%d.S4, V%d.S4", weight, x, bias)
	}, "bias", "x", "weight")
}

package kernel

import (
	"math"

	"golang.org/x/sys/cpu"
)

// lanes is the float32s in a vector.
const lanes = 4

func accelerated() []Set {
	set := &neon{newTiled()}
	if cpu.ARM64.HasASIMDDP {
		bytes := [...]codedTile{matmulBytesx1, matmulBytesx2, matmulBytesx3, matmulBytesx4, matmulBytesx5, matmulBytesx6}
		set.coded[8].matmul = bytes
		for i, unpack := range []func(dst, src *byte, shape *codedShape){unpackQ2, unpackQ3, unpackQ4, unpackQ5, unpackQ6} {
			set.coded[2+i] = codedTiles{matmul: bytes, unpack: unpack}
		}
	}
	return []Set{set}
}

// neon needs only what every arm64 processor has, though without dot products of bytes it
// leaves coded panels to Go. It pads the tail of a row to a whole vector,
// so that no result depends on its place.
type neon struct{ tiled }

func (*neon) Name() string { return "neon" }

func (*neon) Softmax(x []float32) (peak, sum float32) {
	whole, lowest := len(x)&^(lanes-1), float32(math.Inf(-1))
	tail := [lanes]float32{lowest, lowest, lowest, lowest}
	copy(tail[:], x[whole:])
	peak = max(largest(&x[0], whole), largest(&tail[0], lanes))
	sum = expSum(&x[0], whole, peak) + expSum(&tail[0], lanes, peak)
	copy(x[whole:], tail[:])
	return peak, sum
}

// MulAdd leaves the tail to Go, which also fuses a multiply and an add on arm64.
func (n *neon) MulAdd(sums, x, y []float32) {
	whole := len(x) &^ (lanes - 1)
	mulAdd(first(sums, len(x)), &x[0], first(y, len(x)), whole)
	n.generic.MulAdd(sums[whole:], x[whole:], y[whole:])
}

func (n *neon) Scale(out, x []float32, a float32) {
	whole := len(x) &^ (lanes - 1)
	scale(first(out, len(x)), &x[0], whole, a)
	n.generic.Scale(out[whole:], x[whole:], a)
}

func (n *neon) Blend(out, x, y []float32, a float32) {
	whole := len(x) &^ (lanes - 1)
	blend(first(out, len(x)), &x[0], first(y, len(x)), whole, a)
	n.generic.Blend(out[whole:], x[whole:], y[whole:], a)
}

// LayerNorm takes the mean off in two parts, because a float32 would round one that dwarfs
// the deviations. The second is the mean of what the first leaves.
func (*neon) LayerNorm(out, x, weight, bias []float32, eps float32) {
	whole, count := len(x)&^(lanes-1), float32(len(x))
	means := func(centre float32) (mean, meanSquare float32) {
		sum, squares := moments(&x[0], whole, centre)
		for _, v := range x[whole:] {
			sum, squares = sum+(v-centre), squares+(v-centre)*(v-centre)
		}
		return sum / count, squares / count
	}
	rough, _ := means(0)
	rest, meanSquare := means(rough)
	factor := float32(1 / math.Sqrt(float64(max(meanSquare-rest*rest, 0)+eps)))
	normalize(first(out, len(x)), &x[0], first(weight, len(x)), first(bias, len(x)), whole, rough, rest, factor)
	for i := whole; i < len(x); i++ {
		out[i] = (x[i]-rough-rest)*factor*weight[i] + bias[i]
	}
}

func (*neon) GELU(out, x []float32, approximate bool) {
	t, terms := tailOf(x, x), geluTerms(approximate)
	gelu(first(out, len(x)), &x[0], &terms[0], t.whole)
	gelu(&t.x[0], &t.x[0], &terms[0], lanes)
	copy(out[t.whole:len(x)], t.x[:])
}

func (*neon) AddReLU(sums, x []float32, a float32) {
	t := tailOf(x, sums)
	addReLU(first(sums, len(x)), &x[0], t.whole, a)
	addReLU(&t.y[0], &t.x[0], lanes, a)
	copy(sums[t.whole:len(x)], t.y[:])
}

// tail holds the elements of two rows that follow their last whole vector, padded.
type tail struct {
	x, y  [lanes]float32
	whole int
}

func tailOf(x, y []float32) (t tail) {
	t.whole = len(x) &^ (lanes - 1)
	copy(t.x[:], x[t.whole:])
	copy(t.y[:], y[t.whole:len(x)])
	return t
}

func (*neon) SwiGLU(out, gate, up []float32) {
	t := tailOf(gate, up)
	swiGLU(first(out, len(gate)), &gate[0], &up[0], t.whole)
	swiGLU(&t.x[0], &t.x[0], &t.y[0], lanes)
	copy(out[t.whole:len(gate)], t.x[:])
}

func (*neon) GLU(out, gate, up []float32, a Activation) {
	t := tailOf(gate, up)
	glu(first(out, len(gate)), &gate[0], &up[0], t.whole, a.Linear, a.Cubic, a.Limit, -a.Limit, a.Shift)
	glu(&t.x[0], &t.x[0], &t.y[0], lanes, a.Linear, a.Cubic, a.Limit, -a.Limit, a.Shift)
	copy(out[t.whole:len(gate)], t.x[:])
}

func (*neon) SigmoidGate(out, gate, x []float32) {
	t := tailOf(gate, x)
	sigmoidGate(first(out, len(gate)), &gate[0], &x[0], t.whole)
	sigmoidGate(&t.x[0], &t.x[0], &t.y[0], lanes)
	copy(out[t.whole:len(gate)], t.x[:])
}

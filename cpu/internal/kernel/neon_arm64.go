package kernel

import "math"

// lanes is the float32s in a vector.
const lanes = 4

func accelerated() []Set { return []Set{&neon{newTiled()}} }

// neon needs only what every arm64 processor has. It pads the tail of a row to a
// whole vector, so that no result depends on its place.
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

func (*neon) SwiGLU(out, gate, up []float32) {
	n := len(gate)
	whole := n &^ (lanes - 1)
	swiGLU(first(out, n), &gate[0], first(up, n), whole)
	if whole < n {
		var tail, upTail [lanes]float32
		copy(tail[:], gate[whole:])
		copy(upTail[:], up[whole:n])
		swiGLU(&tail[0], &tail[0], &upTail[0], lanes)
		copy(out[whole:n], tail[:])
	}
}

package reference

import (
	"cmp"
	"math"
	"slices"
)

// keepKeys is the memory of a layer of ordinary attention.
func (m *Model) keepKeys(layer int, p *prefix, x []float64) memory {
	at := layerName(layer) + "self_attn."
	return memory{keys: m.rotated(layer, at+"k_norm", m.linear(at+"k_proj", x), p), values: m.linear(at+"v_proj", x)}
}

// attention returns the output of a layer of ordinary attention.
func (m *Model) attention(layer int, p *prefix, x []float64) []float64 {
	at := layerName(layer) + "self_attn."
	q, gates := m.linear(at+"q_proj", x), []float64(nil)
	if m.KeyHeads > 0 {
		q, gates = unzip(q, m.HeadSize, m.HeadSize)
	}
	seen := p.history()
	if m.slides(layer) {
		seen = seen[:min(len(seen), int(m.SlidingWindow))]
	}
	scale := cmp.Or(m.Scores, 1/math.Sqrt(cmp.Or(m.QueryScalar, float64(m.HeadSize))))
	out := m.attend(layer, seen, scaled(scale, m.rotated(layer, at+"q_norm", q, p)))
	for j, gate := range gates {
		out[j] *= sigmoid(gate)
	}
	return m.linear(at+"o_proj", out)
}

// attend returns each head's attention over the tokens, for queries that are scaled already.
func (m *Model) attend(layer int, tokens []*prefix, q []float64) (out []float64) {
	size, sinks := len(q)/m.Heads, m.weights[layerName(layer)+"self_attn.sinks"]
	kvHeads := len(tokens[0].memories[layer].keys) / size
	for h := range m.Heads {
		kv, total := h/(m.Heads/kvHeads), 0.0
		if sinks != nil {
			total = math.Exp(sinks[h])
		}
		head := make([]float64, len(tokens[0].memories[layer].values)/kvHeads)
		// In float64 these scores cannot overflow, so the highest is not subtracted.
		for _, p := range tokens {
			weight := math.Exp(dot(q[h*size:][:size], p.memories[layer].keys[kv*size:]))
			addScaled(head, weight, p.memories[layer].values[kv*len(head):])
			total += weight
		}
		out = append(out, scaled(1/total, head)...)
	}
	return out
}

// rotated applies the named norm, if there is one, and RoPE to the queries or the keys of p.
func (m *Model) rotated(layer int, norm string, heads []float64, p *prefix) []float64 {
	// A norm is as wide as one head, or in MiniMax-M2 as all of them.
	if gain := m.weights[norm+".weight"]; gain != nil {
		for part := range slices.Chunk(heads, len(gain)) {
			copy(part, m.norm(norm, part))
		}
	}
	m.rotate(layer, p, heads, rotation{headSize: m.HeadSize, size: int(float64(m.HeadSize) * cmp.Or(m.Rotary, 1))})
	return heads
}

// rotation says which elements of each head RoPE turns: size of them, from first on.
// Each pairs with its neighbour, or else with its like in the other half.
type rotation struct {
	headSize, first, size int
	neighbours            bool
}

func (m *Model) rotate(layer int, p *prefix, heads []float64, r rotation) {
	for pair := range r.size / 2 {
		a, b := r.first+pair, r.first+pair+r.size/2
		if r.neighbours {
			a, b = r.first+2*pair, r.first+2*pair+1
		}
		sin, cos := m.angle(layer, p.coordinates[m.axis(pair)], pair, r.size/2)
		for head := range slices.Chunk(heads, r.headSize) {
			head[a], head[b] = head[a]*cos-head[b]*sin, head[b]*cos+head[a]*sin
		}
	}
}

// plainAngle is RoPE without any scaling.
func (c Config) plainAngle(layer, position, pair, pairs int) (sin, cos float64) {
	theta := c.RoPETheta
	if c.slides(layer) {
		theta = cmp.Or(c.LocalTheta, theta)
	}
	return math.Sincos(float64(position) * math.Pow(theta, -float64(pair)/float64(pairs)))
}

// unzip parts values that hold runs of two sizes in turn.
func unzip(values []float64, aSize, bSize int) (a, b []float64) {
	for both := range slices.Chunk(values, aSize+bSize) {
		a, b = append(a, both[:aSize]...), append(b, both[aSize:]...)
	}
	return a, b
}

package reference

import (
	"math"
	"slices"
)

// keepDelta returns what a token writes to the state of a gated delta rule.
func (m *Model) keepDelta(layer int, p *prefix, x []float64) memory {
	at := layerName(layer) + "linear_attn."
	kept := memory{convInput: m.linear(at+"in_proj_qkv", x), rates: m.linear(at+"in_proj_b", x), decays: m.linear(at+"in_proj_a", x)}
	for h, a := range kept.decays {
		kept.decays[h] = math.Pow(1+math.Exp(a+m.weights[at+"dt_bias"][h]), -math.Exp(m.weights[at+"A_log"][h]))
		kept.rates[h] = sigmoid(kept.rates[h])
	}

	taps, mixed := m.weights[at+"conv1d.weight"], make([]float64, len(kept.convInput))
	for tap, input, earlier := m.ConvWidth-1, kept.convInput, p.parent; ; tap, input, earlier = tap-1, earlier.memories[layer].convInput, earlier.parent {
		for c, v := range input {
			mixed[c] += taps[c*m.ConvWidth+tap] * v
		}
		if tap == 0 || earlier.position < 0 {
			break
		}
	}
	for c, v := range mixed {
		mixed[c] = silu(v)
	}
	n := m.KeyHeads * m.KeySize
	for head := range slices.Chunk(mixed[:2*n], m.KeySize) {
		copy(head, scaled(1/math.Sqrt(dot(head, head)+1e-6), head))
	}
	kept.queries, kept.keys, kept.values = mixed[:n], mixed[n:2*n], mixed[2*n:]
	return kept
}

// deltaRule returns the output of a gated delta rule. It forms no state. A token turns
// the state S into decay·S·(I - rate·k·kᵀ) + rate·v·kᵀ, so S·q can be unrolled from
// the last token to the first.
func (m *Model) deltaRule(layer int, p *prefix, x []float64) []float64 {
	at, history := layerName(layer)+"linear_attn.", p.history()
	var out []float64
	for h := range m.ValueHeads {
		first := h / (m.ValueHeads / m.KeyHeads) * m.KeySize
		q := scaled(1/math.Sqrt(float64(m.KeySize)), p.memories[layer].queries[first:][:m.KeySize])
		head, decay := make([]float64, m.ValueSize), 1.0
		for _, token := range history {
			kept := &token.memories[layer]
			match := kept.rates[h] * dot(q, kept.keys[first:])
			addScaled(head, decay*match, kept.values[h*m.ValueSize:])
			addScaled(q, -match, kept.keys[first:])
			decay *= kept.decays[h]
		}
		out = append(out, m.norm(at+"norm", head)...)
	}
	for j, gate := range m.linear(at+"in_proj_z", x) {
		out[j] *= silu(gate)
	}
	return m.linear(at+"out_proj", out)
}

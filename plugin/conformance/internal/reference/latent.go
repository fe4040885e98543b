package reference

import (
	"cmp"
	"math"
	"slices"
)

// latentEps is the epsilon of the norms within a layer of latent attention.
const latentEps = 1e-6

// keepLatent expands a token's latent into every head's key and value. A device
// caches the latent instead.
func (m *Model) keepLatent(layer int, p *prefix, x []float64) (kept memory) {
	at := layerName(layer) + "self_attn."
	latent, shared := unzip(m.linear(at+"kv_a_proj_with_mqa", x), m.Rank, m.RoPESize)
	m.rotate(layer, p, shared, rotation{headSize: m.RoPESize, size: m.RoPESize, neighbours: true})
	own, values := unzip(m.linear(at+"kv_b_proj", m.normWith(at+"kv_a_layernorm", latent, latentEps)), m.NoPESize, m.LatentValueSize)
	kept.values = values
	for head := range slices.Chunk(own, m.NoPESize) {
		kept.keys = append(append(kept.keys, head...), shared...)
	}
	if m.hasIndexer(layer) {
		key := m.linear(at+"indexer.wk", x)
		mean := sums(key, uint64(len(key)))[0] / float64(len(key))
		for j := range key {
			key[j] -= mean
		}
		kept.indexKey = m.normWith(at+"indexer.k_norm", key, latentEps)
		addScaled(kept.indexKey, 1, m.weights[at+"indexer.k_norm.bias"])
		m.rotateForIndexer(layer, p, kept.indexKey)
	}
	return kept
}

// latentAttention returns the output of a layer of latent attention.
func (m *Model) latentAttention(layer int, p *prefix, x []float64) []float64 {
	at, size := layerName(layer)+"self_attn.", m.NoPESize+m.RoPESize
	compressed := m.normWith(at+"q_a_layernorm", m.linear(at+"q_a_proj", x), latentEps)
	q := m.linear(at+"q_b_proj", compressed)
	m.rotate(layer, p, q, rotation{headSize: size, first: m.NoPESize, size: m.RoPESize, neighbours: true})
	if m.hasIndexer(layer) {
		m.index(layer, p, x, compressed)
	}
	seen := p.chosen
	if m.IndexTopK == 0 {
		seen = p.history()
	}
	return m.linear(at+"o_proj", m.attend(layer, seen, scaled(cmp.Or(m.Scores, 1/math.Sqrt(float64(size))), q)))
}

// index chooses the tokens that p attends to.
func (m *Model) index(layer int, p *prefix, x, compressed []float64) {
	if p.chosen = p.history(); len(p.chosen) <= m.IndexTopK {
		return
	}
	at := layerName(layer) + "self_attn.indexer."
	q := m.linear(at+"wq_b", compressed)
	m.rotateForIndexer(layer, p, q)
	weights := scaled(1/math.Sqrt(float64(m.IndexHeads*m.IndexSize)), m.linear(at+"weights_proj", x))
	scores := map[*prefix]float64{}
	for _, token := range p.chosen {
		for h, weight := range weights {
			scores[token] += weight * max(0, dot(token.memories[layer].indexKey, q[h*m.IndexSize:]))
		}
	}
	slices.SortFunc(p.chosen, func(a, b *prefix) int { return cmp.Or(cmp.Compare(scores[b], scores[a]), a.position-b.position) })
	p.indexLead = min(p.indexLead, scores[p.chosen[m.IndexTopK-1]]-scores[p.chosen[m.IndexTopK]])
	p.chosen = slices.Clone(p.chosen[:m.IndexTopK])
}

func (m *Model) rotateForIndexer(layer int, p *prefix, heads []float64) {
	m.rotate(layer, p, heads, rotation{headSize: m.IndexSize, size: m.RoPESize, neighbours: m.ModelType == "glm_moe_dsa"})
}

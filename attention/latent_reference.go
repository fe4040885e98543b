package attention

import (
	"cmp"
	"slices"
)

// LatentReference is one layer of latent attention in plain Go. It is slow, sums in
// float64, and defines the result that a [LatentBackend] must approximate.
type LatentReference struct {
	spec                        LatentSpec
	up                          []float32
	latents, rotated, indexKeys rows
}

// NewLatentReference returns a layer with an empty cache. up holds the elements of
// the array that [LatentBackend.NewWeights] takes.
func NewLatentReference(spec LatentSpec, up []float32) *LatentReference {
	return &LatentReference{spec: spec, up: up, latents: rows{}, rotated: rows{}, indexKeys: rows{}}
}

// Select runs the indexer of a sparse layer, on row-major slices. It stores k, and
// returns the positions that each token attends to, in order.
func (r *LatentReference) Select(q, k, weights []float32, step *CommonMetadata) [][]int {
	s := &r.spec
	r.indexKeys.store(k, step)
	chosen := make([][]int, len(step.Positions))
	for request, t := range step.tokens {
		slots := step.slots(request, 0, int(step.Positions[t])+1)
		scores, positions := make([]float64, len(slots)), make([]int, len(slots))
		for position, slot := range slots {
			positions[position] = position
			if len(slots) <= s.TopK {
				continue
			}
			key := r.indexKeys.at(slot, 0, s.IndexSize)
			for h := t * s.IndexHeads; h < (t+1)*s.IndexHeads; h++ {
				scores[position] += float64(weights[h]) * max(0, dot(key, q[h*s.IndexSize:]))
			}
		}
		slices.SortStableFunc(positions, func(a, b int) int { return cmp.Compare(scores[b], scores[a]) })
		chosen[t] = positions[:min(len(positions), s.TopK)]
		slices.Sort(chosen[t])
	}
	return chosen
}

// Forward does what [LatentBackend.Forward] does, on row-major slices. chosen is a
// result of Select, or nil to attend to every position. It sets the rows of padding
// requests to zero.
func (r *LatentReference) Forward(out, q, qRoPE, latent, kRoPE []float32, chosen [][]int, step *CommonMetadata) {
	s := &r.spec
	r.latents.store(latent, step)
	r.rotated.store(kRoPE, step)
	clear(out)
	for request, t := range step.tokens {
		slots := step.slots(request, 0, int(step.Positions[t])+1)
		if chosen != nil {
			for i, position := range chosen[t] {
				slots[i] = slots[position]
			}
			slots = slots[:len(chosen[t])]
		}
		for h := range s.Heads {
			at := t*s.Heads + h
			r.attend(out[at*s.ValueSize:][:s.ValueSize], q[at*s.KeySize:][:s.KeySize], qRoPE[at*s.RoPESize:][:s.RoPESize], h, slots)
		}
	}
}

// attend computes one head of one token. The projections are linear, so they are
// applied to the query and to the result, instead of to every position.
func (r *LatentReference) attend(out, q, qRoPE []float32, head int, slots []int32) {
	s := &r.spec
	up := r.up[head*(s.KeySize+s.ValueSize)*s.Rank:]
	absorbed, mixed, scores := make([]float64, s.Rank), make([]float64, s.Rank), make([]float64, len(slots))
	for i, x := range q {
		addScaled(absorbed, float64(x), up[i*s.Rank:])
	}
	for i, slot := range slots {
		scores[i] = (dot(absorbed, r.latents.at(slot, 0, s.Rank)) + dot(qRoPE, r.rotated.at(slot, 0, s.RoPESize))) * float64(s.Scale)
	}
	for i, weight := range softmax(scores) {
		addScaled(mixed, weight, r.latents.at(slots[i], 0, s.Rank))
	}
	for i := range out {
		out[i] = float32(dot(mixed, up[(s.KeySize+i)*s.Rank:]))
	}
}

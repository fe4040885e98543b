package attention

import "math"

// Reference is one layer of paged attention in plain Go. It is slow, sums in
// float64, and defines the result that a [Backend] must approximate.
type Reference struct {
	spec         Spec
	keys, values []float32 // [slot][KV head][head size]
}

// NewReference returns a layer with an empty cache of numBlocks blocks.
func NewReference(spec Spec, numBlocks int) *Reference {
	size := numBlocks * spec.BlockSize * spec.KVHeads * spec.HeadSize
	return &Reference{spec: spec, keys: make([]float32, size), values: make([]float32, size)}
}

// Forward does what [Backend.Forward] does, on row-major slices. It sets the
// rows of padding requests to zero.
func (r *Reference) Forward(out, q, k, v []float32, step *CommonMetadata) {
	size := r.spec.HeadSize
	width := r.spec.KVHeads * size
	for t, slot := range step.SlotMapping {
		if slot != PaddingSlot {
			copy(r.keys[int(slot)*width:], k[t*width:(t+1)*width])
			copy(r.values[int(slot)*width:], v[t*width:(t+1)*width])
		}
	}
	clear(out)
	for i := range step.NumActualReqs {
		blocks := step.Blocks(i)
		for t := int(step.QueryStartLoc[i]); t < int(step.QueryStartLoc[i+1]); t++ {
			for h := range r.spec.Heads {
				kvHead := h / (r.spec.Heads / r.spec.KVHeads)
				at := (t*r.spec.Heads + h) * size
				r.attend(out[at:at+size], q[at:at+size], int(step.Positions[t])+1, func(pos int) int {
					slot := int(blocks[pos/step.BlockSize])*step.BlockSize + pos%step.BlockSize
					return slot*width + kvHead*size
				})
			}
		}
	}
}

// attend computes one head of one token over length positions, whose keys and
// values start at index(position).
func (r *Reference) attend(out, q []float32, length int, index func(pos int) int) {
	scores := make([]float64, length)
	highest := math.Inf(-1)
	for pos := range scores {
		key := r.keys[index(pos):]
		for d, x := range q {
			scores[pos] += float64(x) * float64(key[d])
		}
		scores[pos] *= float64(r.spec.Scale)
		highest = max(highest, scores[pos])
	}
	sums, total := make([]float64, len(out)), 0.0
	for pos, score := range scores {
		weight := math.Exp(score - highest)
		total += weight
		value := r.values[index(pos):]
		for d := range sums {
			sums[d] += weight * float64(value[d])
		}
	}
	for d, sum := range sums {
		out[d] = float32(sum / total)
	}
}

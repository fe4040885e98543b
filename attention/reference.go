package attention

import (
	"math"
	"slices"
)

// Reference is one layer of paged attention in plain Go. It is slow, sums in
// float64, and defines the result that a [Backend] must approximate.
type Reference struct {
	// Sinks holds a logit for each head, if [Spec.Sinks] is set.
	Sinks []float32

	spec         Spec
	keys, values rows
}

// NewReference returns a layer with an empty cache. That takes memory as it is
// written, whatever its number of blocks.
func NewReference(spec Spec, _ int) *Reference {
	return &Reference{spec: spec, keys: rows{}, values: rows{}}
}

// Forward does what [Backend.Forward] does, on row-major slices. It sets the
// rows of padding requests to zero.
func (r *Reference) Forward(out, q, k, v []float32, step *CommonMetadata) {
	s := &r.spec
	r.keys.store(k, step)
	r.values.store(v, step)
	clear(out)
	for request, t := range step.tokens {
		slots := step.slots(request, s.FirstVisible(int(step.Positions[t])), int(step.Positions[t])+1)
		for h := range s.Heads {
			at, kvAt := (t*s.Heads+h)*s.HeadSize, h/(s.Heads/s.KVHeads)*s.HeadSize
			scores := make([]float64, len(slots), len(slots)+1)
			for i, slot := range slots {
				scores[i] = dot(q[at:][:s.HeadSize], r.keys.at(slot, kvAt, s.HeadSize)) * float64(s.Scale)
			}
			if s.Sinks {
				scores = append(scores, float64(r.Sinks[h]))
			}
			sums := make([]float64, s.HeadSize)
			for i, weight := range softmax(scores)[:len(slots)] {
				addScaled(sums, weight, r.values.at(slots[i], kvAt, s.HeadSize))
			}
			round(out[at:], sums)
		}
	}
}

// rows holds what each slot of a reference's cache was given. Only written slots
// take memory.
type rows map[int32][]float32

// store copies each of a step's rows of x to its slot.
func (r rows) store(x []float32, step *CommonMetadata) {
	for t, slot := range step.SlotMapping {
		if width := len(x) / len(step.SlotMapping); slot != PaddingSlot {
			r[slot] = append(r[slot][:0], x[t*width:][:width]...)
		}
	}
}

// at returns n elements of a slot. One that was never written holds zeros.
func (r rows) at(slot int32, first, n int) []float32 {
	if row := r[slot]; row != nil {
		return row[first:][:n]
	}
	return make([]float32, n)
}

// tokens yields each token that is not padding, after its request.
func (m *CommonMetadata) tokens(yield func(request, token int) bool) {
	for i := range m.NumActualReqs {
		for t := m.QueryStartLoc[i]; t < m.QueryStartLoc[i+1]; t++ {
			if !yield(i, int(t)) {
				return
			}
		}
	}
}

// slots returns the slots of a request's positions from first to end-1.
func (m *CommonMetadata) slots(request, first, end int) []int32 {
	blocks, slots := m.Blocks(request), make([]int32, 0, end-first)
	for position := first; position < end; position++ {
		slots = append(slots, blocks[position/m.BlockSize]*int32(m.BlockSize)+int32(position%m.BlockSize))
	}
	return slots
}

type float interface{ float32 | float64 }

// dot and addScaled are nearly all of the work, which the race detector would slow tenfold.
//
//go:norace
func dot[A, B float](a []A, b []B) (sum float64) {
	for i, x := range a {
		sum += float64(x) * float64(b[i])
	}
	return sum
}

//go:norace
func addScaled[T float](sums []float64, factor float64, x []T) {
	for i := range sums {
		sums[i] += factor * float64(x[i])
	}
}

// softmax works in place.
func softmax(scores []float64) []float64 {
	highest, total := slices.Max(scores), 0.0
	for i, score := range scores {
		scores[i] = math.Exp(score - highest)
		total += scores[i]
	}
	for i := range scores {
		scores[i] /= total
	}
	return scores
}

func round(out []float32, x []float64) {
	for i, v := range x {
		out[i] = float32(v)
	}
}

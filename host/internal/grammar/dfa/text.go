package dfa

import (
	"math"
	"unsafe"
)

const never = math.MaxInt32

// Text is an automaton that also knows the lengths at which it can accept, so that bounds on a
// text's length are counters and not states.
type Text struct {
	*DFA
	// shortest[n][q] is the length of the shortest way from q to acceptance that has at least n
	// characters. It is nil where every length will do.
	shortest [][]int32
	horizon  int32
}

// Unmeasured returns the Text of an automaton that is Any, or whose length has no bounds.
func Unmeasured(d *DFA) *Text { return &Text{DFA: d} }

// Measure returns the Text of d for a minimum length of up to minLength.
func Measure(budget *Budget, d *DFA, minLength int32) (*Text, error) {
	t := &Text{DFA: d, shortest: [][]int32{distances(d.states)}}
	for n := range minLength {
		row := make([]int32, len(d.states))
		work := stateCost
		for q, s := range d.states {
			row[q] = never
			for _, e := range s.edges {
				if rest := t.shortest[n][e.To]; rest != never {
					row[q] = min(row[q], rest+1)
				}
			}
			work += 1 + len(s.edges)
		}
		if err := budget.Spend(work); err != nil {
			return nil, err
		}
		t.shortest = append(t.shortest, row)
	}
	t.horizon = minLength
	for _, row := range t.shortest {
		for _, length := range row {
			if length != never {
				t.horizon = max(t.horizon, length)
			}
		}
	}
	return t, nil
}

// CanEnd reports whether state q can reach acceptance in need to room characters.
func (t *Text) CanEnd(q, need, room int32) bool {
	if t.shortest == nil {
		return need <= room
	}
	length := t.shortest[need][q]
	return length != never && length <= room
}

// Horizon returns the room beyond which more makes no difference to CanEnd.
func (t *Text) Horizon() int32 { return t.horizon }

// Bytes returns the memory that t holds.
func (t *Text) Bytes() int64 {
	const sliceHeader = int(unsafe.Sizeof([]int32{}))
	n := int(unsafe.Sizeof(*t)) + sliceHeader + len(t.shortest)*(sliceHeader+4*len(t.states))
	for _, s := range t.states {
		n += int(unsafe.Sizeof(s)) + cap(s.edges)*int(unsafe.Sizeof(Edge{})) + 4
	}
	return int64(n)
}

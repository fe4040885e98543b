package schema

import (
	"errors"
	"fmt"
	"slices"
)

// prune removes every way into a shape that no finite value has, so that no dead end is left.
func (b *builder) prune(root Union) (*Table, error) {
	live := make([]bool, len(b.shapes))
	for changed := true; changed; {
		changed = false
		// Members are mostly made after their containers, so this order needs few rounds.
		for id, s := range slices.Backward(b.shapes) {
			if live[id] {
				continue
			}
			work := 1 + len(s.Rest)
			for _, m := range slices.Concat(s.Members, s.Extras) {
				work += 4 + len(m.Value)
			}
			if err := b.budget.Spend(work); err != nil {
				return nil, err
			}
			if _, live[id] = s.restrict(live); live[id] {
				changed = true
			}
		}
	}
	table := &Table{Shapes: make([]Shape, len(b.shapes)), Root: root.restrict(live)}
	for id, s := range b.shapes {
		if live[id] {
			table.Shapes[id], _ = s.restrict(live)
		}
	}
	switch {
	case len(table.Root) > 0:
		return table, b.checkSets(table)
	case len(b.narrowed) > 0:
		return nil, errors.New(`no value is sure to satisfy it: its keywords contradict each other, or a "not", "if" or "oneOf" cannot be enforced`)
	case b.cause != nil:
		return nil, fmt.Errorf("no value satisfies it: %w", b.cause)
	}
	return nil, errors.New("no value satisfies it: its keywords contradict each other, or it recurses without end")
}

func (u Union) restrict(live []bool) Union {
	return slices.DeleteFunc(slices.Clone(u), func(id int32) bool { return !live[id] })
}

// restrict returns s with only live shapes inside it, and whether a value is left.
func (s Shape) restrict(live []bool) (Shape, bool) {
	if s.Kind == Bare || s.Kind == String {
		return s, true
	}
	members := s.Members
	s.Members = nil
	var required int32
	for _, m := range members {
		switch m.Value = m.Value.restrict(live); {
		case len(m.Value) > 0:
			s.Members = append(s.Members, m)
		case m.Required:
			return Shape{}, false
		case s.Kind == Array:
			s.Max = min(s.Max, int32(len(s.Members)))
		}
	}
	for i := range slices.Backward(s.Members) {
		if s.Members[i].Required {
			required++
		}
		s.Members[i].RequiredLeft = required
	}
	extras := s.Extras
	s.Extras = nil
	for _, m := range extras {
		if m.Value = m.Value.restrict(live); len(m.Value) > 0 {
			s.Extras = append(s.Extras, m)
		}
	}
	if s.Rest = s.Rest.restrict(live); len(s.Rest)+len(s.Extras) == 0 {
		s.Max = min(s.Max, int32(len(s.Members)))
	}
	return s, max(s.Min, required) <= s.Max
}

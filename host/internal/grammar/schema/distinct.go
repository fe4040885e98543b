package schema

import "github.com/belay-engine/belay/host/internal/grammar/dfa"

// checkSets refuses a unique array that may run out of items before it has its least count.
func (b *builder) checkSets(t *Table) error {
	for id, s := range t.Shapes {
		if !s.Unique || s.Min < 2 {
			continue
		}
		for i := range min(int(s.Min), len(s.Members)+1) {
			// Whatever came before it, item i needs i+1 values to choose from.
			items, need := s.Rest, int(s.Min)
			if i < len(s.Members) {
				items, need = s.Members[i].Value, i+1
			}
			count := b.countValues(t, items, need, proofDepth)
			if err := b.budget.Spend(0); err != nil {
				return err
			}
			if count < need {
				return b.sets[int32(id)].errorf("needs %d distinct items, and only %d are sure to exist", need, count)
			}
		}
	}
	return nil
}

// countValues returns a number of distinct values that the shapes have at least, or enough.
func (b *builder) countValues(t *Table, shapes Union, enough, depth int) int {
	var byKind [Object + 1]int
	for _, id := range shapes {
		s, count := &t.Shapes[id], 1
		switch {
		case b.budget.Spend(8+len(s.Members)) != nil:
			return 0
		case s.Free && s.Max > 0:
			count = enough
		case s.Text != nil:
			count = b.countTexts(s, enough)
		case depth > 0 && s.Max > 0:
			for i, m := range s.Members {
				if count < enough && (m.Required || s.Max == Unbounded || s.Kind == Array && int32(i) < s.Max) {
					count = max(count, b.countValues(t, m.Value, enough, depth-1))
				}
			}
			if s.Max == Unbounded && len(s.Rest)+len(s.Extras) > 0 {
				count = max(count, b.countValues(t, s.Rest, enough, depth-1))
				for _, m := range s.Extras {
					count = max(count, b.countValues(t, m.Value, enough, depth-1))
				}
			}
		}
		byKind[s.Kind] = max(byKind[s.Kind], count)
	}
	return byKind[Bare] + byKind[String] + byKind[Array] + byKind[Object]
}

// countTexts counts the values of a scalar shape, shortest first, until there are enough.
func (b *builder) countTexts(s *Shape, enough int) (count int) {
	// A number counts only in its plain spelling: with no exponent, no 0 at the end of a fraction,
	// and no minus before 0.
	type prefix struct {
		state          int32
		point, negated bool
		last           rune
	}
	prefixes := map[prefix]int{{}: 1}
	for length := int32(0); len(prefixes) > 0 && length <= s.Max && count < enough; length++ {
		longer := map[prefix]int{}
		for p, ways := range prefixes {
			if s.Text.Accepts(p.state) && length >= s.Min && (p.last != '0' || !p.point && !p.negated) {
				count += ways
			}
			edges := s.Text.Edges(p.state, 0, 1<<30)
			if b.budget.Spend(16*(1+len(edges))) != nil {
				return 0
			}
			for _, e := range edges {
				add := func(next prefix, e dfa.Edge) { longer[next] = min(longer[next]+ways*int(e.Hi-e.Lo+1), enough) }
				if s.Kind == String {
					add(prefix{state: e.To}, e)
					continue
				}
				for r := e.Lo; r <= e.Hi; r++ {
					if exponent := (r == 'e' || r == 'E') && '0' <= p.last && p.last <= '9'; !exponent {
						add(prefix{e.To, p.point || r == '.', p.last == '-', r}, dfa.Edge{})
					}
				}
			}
		}
		prefixes = longer
	}
	return count
}

package schema

import (
	"math/big"
	"slices"
)

// types is a set of JSON types, with numbers split in two.
type types uint8

const (
	null types = 1 << iota
	boolean
	integer
	fraction
	text
	array
	object

	number  = integer | fraction
	anyType = object<<1 - 1
)

// scalar is a member of an enum.
type scalar struct {
	typ types
	// text is a string's content, or the one spelling of any other value.
	text string
}

// span is an inclusive range of counts.
type span struct{ min, max int32 }

func (s span) and(o span) span { return span{max(s.min, o.min), min(s.max, o.max)} }
func (s span) empty() bool     { return s.min > s.max || s.min == Unbounded }

// bound is a limit on numbers, if at is set.
type bound struct {
	at        *big.Rat
	exclusive bool
}

// The sides of a bound, as the sign of an allowed number's comparison with it.
const (
	above = 1
	below = -1
)

func (b bound) allows(comparison, side int) bool {
	return comparison == side || comparison == 0 && !b.exclusive
}

func (b bound) holds(n *big.Rat, side int) bool { return b.at == nil || b.allows(n.Cmp(b.at), side) }

func (b bound) and(o bound, side int) bound {
	if o.at != nil && b.holds(o.at, side) {
		return o
	}
	return b
}

// rules are the keywords that look at a value and not into its members.
type rules struct {
	types types
	// enum, unless it is nil, lists all that is allowed.
	enum                      []scalar
	lower, upper              bound
	multiples                 []*value
	patterns, formats         []*value
	length, items, properties span
	// unlisted and unmatched are the values and the patterns that are ruled out.
	unlisted  []scalar
	unmatched []*value
}

// count returns the bounds on the size of a string, an array or an object.
func (r *rules) count(of types) *span {
	switch of {
	case text:
		return &r.length
	case array:
		return &r.items
	}
	return &r.properties
}

func anything() rules {
	all := span{0, Unbounded}
	return rules{types: anyType, length: all, items: all, properties: all}
}

// merge returns the rules that all of c's schemas make together.
func (b *builder) merge(c conjunction) (rules, error) {
	r := anything()
	for _, s := range c {
		if err := b.budget.Spend(8 + 4*(len(s.enum)+len(r.enum)+len(s.unlisted))); err != nil {
			return r, err
		}
		r.types &= s.types
		r.lower, r.upper = r.lower.and(s.lower, above), r.upper.and(s.upper, below)
		r.length, r.items, r.properties = r.length.and(s.length), r.items.and(s.items), r.properties.and(s.properties)
		r.multiples = append(r.multiples, s.multiples...)
		r.patterns = append(r.patterns, s.patterns...)
		r.formats = append(r.formats, s.formats...)
		r.unlisted = append(r.unlisted, s.unlisted...)
		r.unmatched = append(r.unmatched, s.unmatched...)
		if r.enum == nil {
			r.enum = slices.Clone(s.enum)
		} else if s.enum != nil {
			r.enum = keep(r.enum, s.enum, true)
		}
	}
	r.enum = keep(r.enum, r.unlisted, false)
	r.dropImpossibleTypes()
	return r, nil
}

// keep returns the values that are among others, or else those that are not.
func keep(values, others []scalar, among bool) []scalar {
	listed := make(map[scalar]bool, len(others))
	for _, v := range others {
		listed[v] = true
	}
	return slices.DeleteFunc(values, func(v scalar) bool { return listed[v] != among })
}

func (r *rules) dropImpossibleTypes() {
	if r.lower.at != nil && r.upper.at != nil && (!r.lower.holds(r.upper.at, above) || !r.upper.holds(r.lower.at, below)) {
		r.types &^= number
	}
	if r.length.empty() {
		r.types &^= text
	}
	if r.items.empty() {
		r.types &^= array
	}
	if r.properties.empty() {
		r.types &^= object
	}
	if r.enum != nil {
		var listed types
		for _, v := range r.enum {
			listed |= v.typ
		}
		r.types &= listed
	}
}

// listed returns the texts of the enum's members that have one of the types.
func (r *rules) listed(of types) []string { return spellings(r.enum, of&r.types) }

func spellings(values []scalar, of types) []string {
	var texts []string
	for _, v := range values {
		if v.typ&of != 0 {
			texts = append(texts, v.text)
		}
	}
	return texts
}

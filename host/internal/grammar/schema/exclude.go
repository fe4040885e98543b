package schema

import (
	"fmt"
	"slices"
)

// proofDepth is how far into members a proof looks for a contradiction.
const proofDepth = 4

// alternatives returns the ways to satisfy all the schemas, each narrowed until no value that is
// generated for it fits a schema that it excludes: by not, by if, or as another branch of a oneOf.
func (b *builder) alternatives(schemas []*node) (narrowed, all []conjunction, err error) {
	if all, err = b.expandAll(schemas, 0); err != nil {
		return nil, nil, err
	}
	for _, c := range all {
		if !slices.ContainsFunc(c, func(n *node) bool { return n.excluded != nil }) {
			narrowed = append(narrowed, c)
			continue
		}
		key := c.key()
		some, ok := b.narrowed[key]
		if !ok {
			// A schema that contains itself meets this entry only in viable, which may guess.
			b.narrowed[key] = []conjunction{c}
			if some, err = b.narrow(c, 0); err != nil {
				return nil, nil, err
			}
			b.narrowed[key] = some
		}
		narrowed = append(narrowed, some...)
	}
	return narrowed, all, nil
}

// checkOverlap refuses a oneOf among the alternatives, all of which narrowing has ruled out. Its
// author most likely meant anyOf.
func checkOverlap(all []conjunction) error {
	for _, c := range all {
		for _, n := range c {
			if n.excluded != nil && n.source.name == "oneOf" {
				return n.source.errorf("leaves no value that is sure to fit only one branch; use anyOf")
			}
		}
	}
	return nil
}

// narrow applies the exclusions of c's schemas from index from on, and of those that this adds.
func (b *builder) narrow(c conjunction, from int) ([]conjunction, error) {
	i := slices.IndexFunc(c[from:], func(n *node) bool { return n.excluded != nil })
	if i < 0 {
		return []conjunction{c}, nil
	}
	n, all := c[from+i], []conjunction{c}
	for _, excluded := range n.excluded {
		if excluded == n.branch {
			continue
		}
		others, err := b.expand(excluded, 0)
		if err != nil {
			return nil, err
		}
		for _, other := range others {
			if all, err = b.flatMap(all, n, func(c conjunction) ([]conjunction, error) { return b.avoid(c, other.untagged(), n) }); err != nil {
				return nil, err
			}
		}
	}
	return b.flatMap(all, n, func(c conjunction) ([]conjunction, error) { return b.narrow(c, from+i+1) })
}

func (b *builder) flatMap(all []conjunction, at *node, each func(conjunction) ([]conjunction, error)) ([]conjunction, error) {
	var mapped []conjunction
	seen := map[string]bool{}
	for _, c := range all {
		some, err := each(c)
		if err != nil {
			return nil, err
		}
		for _, c := range some {
			if key := c.key(); !seen[key] {
				seen[key], mapped = true, append(mapped, c)
			}
		}
		if len(mapped) > maxAlternatives {
			return nil, tooManyAlternatives(at)
		}
	}
	return mapped, nil
}

func tooManyAlternatives(at *node) error {
	return fmt.Errorf("the combinators at %s pass the limit of %d alternatives", at.source.pointer(), maxAlternatives)
}

// untagged returns c as a validator reads it.
func (c conjunction) untagged() conjunction {
	return slices.DeleteFunc(slices.Clone(c), func(n *node) bool { return n.isTag })
}

// constant returns the one scalar that some schema of c allows, or nil.
func (c conjunction) constant() *scalar {
	for _, n := range c {
		if len(n.enum) == 1 {
			return &n.enum[0]
		}
	}
	return nil
}

// avoid returns narrower forms of c, whose values all fail other.
func (b *builder) avoid(c, other conjunction, at *node) ([]conjunction, error) {
	// A oneOf of many titled constants is common, and has too many pairs to merge.
	if x, y := c.constant(), other.constant(); x != nil && y != nil && *x != *y {
		return []conjunction{c}, b.budget.Spend(8 + len(c) + len(other))
	}
	both := slices.Concat(c, other)
	common, err := b.merge(both)
	if err != nil {
		return nil, err
	}
	for _, kind := range []types{array, object} {
		if common.types&kind == 0 {
			continue
		}
		if clash, err := b.membersClash(both, &common, kind, proofDepth); err != nil {
			return nil, err
		} else if clash {
			common.types &^= kind
		}
	}
	if common.types == 0 {
		return []conjunction{c}, nil
	}
	breaches, err := b.breaches(c, other, common.types)
	if err != nil {
		return nil, err
	}
	own, err := b.merge(c)
	if err != nil {
		return nil, err
	}
	if safe := own.types &^ common.types; safe != 0 {
		breaches = append(breaches, b.breach(breachKey{rule: "type", types: safe}, at, func(*node) {}))
	}
	var narrowed []conjunction
	for _, breach := range breaches {
		options, err := b.choose([]conjunction{c}, []*node{breach}, at, 0)
		if err != nil {
			return nil, err
		}
		for _, option := range options {
			if viable, err := b.viable(option, breach); err != nil {
				return nil, err
			} else if viable {
				narrowed = append(narrowed, option)
			}
		}
	}
	return narrowed, nil
}

// viable reports whether c may still have a value now that it has taken in a breach. It only keeps
// alternatives from multiplying, so it may say yes in doubt.
func (b *builder) viable(c conjunction, breach *node) (bool, error) {
	r, err := b.merge(c)
	if err != nil || r.types&(array|object) == 0 {
		if err != nil {
			return false, err
		}
		shapes, err := b.scalarShapes(&r)
		return len(shapes) > 0, err
	}
	var member []*node
	switch {
	case len(breach.prefix) > 0:
		member = c.item(len(breach.prefix) - 1)
	case len(breach.names) > 0 && slices.ContainsFunc(c, func(n *node) bool { return slices.Contains(n.required, breach.names[0]) }):
		member = c.property(breach.names[0])
	}
	if member == nil || b.lookahead == proofDepth {
		return true, nil
	}
	b.lookahead++
	narrowed, _, err := b.alternatives(member)
	b.lookahead--
	return len(narrowed) > 0, err
}

// contradict reports whether it is certain that no value satisfies the schemas. It goes by what a
// validator accepts, which is more than what is generated.
func (b *builder) contradict(schemas []*node, depth int) (bool, error) {
	if len(schemas) == 0 {
		return false, b.budget.Spend(1)
	}
	all, err := b.expandAll(schemas, 0)
	if err != nil {
		return false, err
	}
	for _, c := range all {
		c = c.untagged()
		r, err := b.merge(c)
		if err != nil {
			return false, err
		}
		if r.types == 0 {
			continue
		}
		if depth == 0 || r.types != object && r.types != array {
			return false, nil
		}
		if clash, err := b.membersClash(c, &r, r.types, depth); err != nil || !clash {
			return false, err
		}
	}
	return true, nil
}

// membersClash reports whether c's arrays, or its objects, need a member that can have no value.
func (b *builder) membersClash(c conjunction, r *rules, kind types, depth int) (bool, error) {
	var members [][]*node
	for _, n := range c {
		if err := b.budget.Spend(len(c) * (1 + len(n.required) + len(n.prefix))); err != nil {
			return false, err
		}
		if kind == object {
			for _, name := range n.required {
				if err := b.budget.Spend(c.matchingCost(name)); err != nil {
					return false, err
				}
				members = append(members, c.property(name))
			}
			continue
		}
		for i := range min(len(n.prefix)+1, int(r.items.min)) {
			members = append(members, c.item(i))
		}
	}
	// A tag among the members settles it, so try them all before going deep into any.
	for _, deeper := range slices.Compact([]int{0, depth - 1}) {
		for _, schemas := range members {
			if found, err := b.contradict(schemas, deeper); err != nil || found {
				return found, err
			}
		}
	}
	return false, nil
}

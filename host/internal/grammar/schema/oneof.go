package schema

import "slices"

// proofDepth is how far into members a proof looks for a contradiction.
const proofDepth = 4

// proof is the duty to show that, within context, no value fits two branches of a oneOf.
type proof struct {
	of      *node
	context []conjunction
}

func (b *builder) prove(p proof) error {
	for j, second := range p.of.oneOf {
		for i, first := range p.of.oneOf[:j] {
			disjoint, err := b.contradict(p.context, []*node{first, second}, p.of.tag, proofDepth)
			if err != nil {
				return err
			}
			if !disjoint {
				return p.of.source.byName["oneOf"].errorf("has branches %d and %d that one value may fit; use anyOf", i, j)
			}
		}
	}
	return nil
}

// contradict reports whether it is certain that no value satisfies the schemas within context.
// It goes by what a validator accepts, which is more than what is generated. The one exception is
// tag, which every value generated for this oneOf has.
func (b *builder) contradict(context []conjunction, schemas []*node, tag *node, depth int) (bool, error) {
	if len(schemas) == 0 {
		return false, b.budget.Spend(1)
	}
	all, err := b.expandAll(schemas, 0)
	if err != nil {
		return false, err
	}
	if all, err = b.cross(context, all, schemas[0]); err != nil {
		return false, err
	}
	for _, c := range all {
		c = slices.DeleteFunc(c, func(n *node) bool { return n.isTag && n != tag })
		if impossible, err := b.impossible(c, depth); err != nil || !impossible {
			return false, err
		}
	}
	return true, nil
}

func (b *builder) impossible(c conjunction, depth int) (bool, error) {
	r, err := b.merge(c)
	if err != nil || r.types == 0 {
		return err == nil, err
	}
	if depth == 0 || r.types != object && r.types != array {
		return false, nil
	}
	var members [][]*node // that every value has
	for _, n := range c {
		if err := b.budget.Spend(len(c) * (1 + len(n.required) + len(n.prefix))); err != nil {
			return false, err
		}
		if r.types == object {
			for _, name := range n.required {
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
			if found, err := b.contradict([]conjunction{nil}, schemas, nil, deeper); err != nil || found {
				return found, err
			}
		}
	}
	return false, nil
}

package schema

import (
	"slices"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

// patterned is an entry of patternProperties.
type patterned struct {
	names  *dfa.DFA
	schema *node
}

// keyClass is the keys that match just the same patterns.
type keyClass struct {
	keys    *dfa.DFA // or nil for all
	matched []*dfa.DFA
}

// closed reports whether c gets no properties but its declared ones. A schema that lists its
// properties and is silent on others is not asking for any.
func (c conjunction) closed() bool {
	return slices.ContainsFunc(c, func(n *node) bool { return n.declares }) &&
		!slices.ContainsFunc(c, func(n *node) bool { return n.additional != nil || len(n.patterned) > 0 })
}

// extras returns the properties that may follow the declared names, by class of key.
func (b *builder) extras(c conjunction, keys []*node, names []string) ([]Member, error) {
	if c.closed() {
		return nil, nil
	}
	classes, err := b.keyClasses(c)
	if err != nil {
		return nil, err
	}
	var extras []Member
	for _, class := range classes {
		var schemas []*node
		for _, n := range c {
			schemas = n.appendSchemas(schemas, nil, func(names *dfa.DFA) bool { return slices.Contains(class.matched, names) })
		}
		if len(schemas) == 0 && class.keys != nil {
			continue // As with a list of properties, a list of patterns is not asking for others.
		}
		value, err := b.union(schemas)
		if err != nil {
			return nil, err
		}
		if len(value) == 0 {
			continue
		}
		shapes, err := b.keyShapes(keys, class.keys, names)
		if err != nil {
			return nil, err
		}
		for _, key := range shapes {
			extras = append(extras, Member{Key: key, Value: value})
		}
	}
	return extras, nil
}

// appendSchemas appends n's schemas for a property, given its declaration and the patterns that it matches.
func (n *node) appendSchemas(schemas []*node, declared *node, matches func(*dfa.DFA) bool) []*node {
	before := len(schemas)
	if declared != nil {
		schemas = append(schemas, declared)
	}
	for _, p := range n.patterned {
		if matches(p.names) {
			schemas = append(schemas, p.schema)
		}
	}
	if len(schemas) == before && n.additional != nil {
		schemas = append(schemas, n.additional)
	}
	return schemas
}

// matchingCost returns the steps that it takes to try c's patterns on a name.
func (c conjunction) matchingCost(name string) (steps int) {
	for _, n := range c {
		steps += len(n.patterned) * (1 + len(name))
	}
	return steps
}

func (b *builder) keyClasses(c conjunction) ([]keyClass, error) {
	classes := []keyClass{{}}
	for _, n := range c {
		for _, p := range n.patterned {
			var finer []keyClass
			for _, class := range classes {
				halves, err := b.split(class.keys, p.names)
				if err != nil {
					return nil, n.source.byName["patternProperties"].errorf("cannot be enforced: %w", err)
				}
				if !halves[0].Empty() {
					finer = append(finer, keyClass{halves[0], append(slices.Clip(class.matched), p.names)})
				}
				if !halves[1].Empty() {
					finer = append(finer, keyClass{halves[1], class.matched})
				}
			}
			if classes = finer; len(classes) > maxAlternatives {
				return nil, tooManyAlternatives(n)
			}
		}
	}
	return classes, nil
}

// split returns the texts of all, which is nil for any, that by accepts and that it does not.
// Keeping the results lets shapes be described by the addresses of their automata.
func (b *builder) split(all, by *dfa.DFA) (halves [2]*dfa.DFA, err error) {
	key := [2]*dfa.DFA{all, by}
	if halves, ok := b.splits[key]; ok {
		return halves, b.budget.Spend(16)
	}
	if all == nil {
		all = dfa.Any()
	}
	if halves[0], err = dfa.Intersect(b.budget, all, by); err != nil {
		return halves, err
	}
	if halves[1] = all; !halves[0].Empty() {
		if halves[1], err = dfa.Subtract(b.budget, all, by); err != nil {
			return halves, err
		}
	}
	b.splits[key] = halves
	return halves, nil
}

package schema

import "slices"

// breachKey identifies a breach: a schema whose values all break one rule of another. Each is made
// once, so that there are finitely many conjunctions.
type breachKey struct {
	of         *node
	rule, name string
	index      int
	types      types
}

func (b *builder) breach(key breachKey, at *node, fill func(*node)) *node {
	n := b.breached[key]
	if n == nil {
		n = b.newNode(at.source)
		n.types = key.types
		fill(n)
		b.breached[key] = n
	}
	return n
}

// negation returns the schema of the values that fail n.
func (b *builder) negation(n *node) *node {
	return b.breach(breachKey{of: n, rule: "not", types: anyType}, n, func(not *node) { not.excluded = []*node{n} })
}

// absence returns the schema of the values that lack a property.
func (b *builder) absence(name string, of types, at *node) *node {
	return b.breach(breachKey{rule: "absent", name: name, types: of}, at, func(n *node) {
		never := b.newNode(at.source)
		never.types = 0
		n.names, n.byName = []string{name}, map[string]*node{name: never}
	})
}

// breaches lists ways in which a value of c that has one of the types can fail other. There is no
// way to fail a format, on which validators differ, or multipleOf, uniqueItems and propertyNames.
func (b *builder) breaches(c, other conjunction, of types) ([]*node, error) {
	other = slices.DeleteFunc(slices.Clone(other), func(n *node) bool { return slices.Contains(c, n) })
	var all []*node
	if of&object != 0 {
		some, certain, err := b.propertyBreaches(c, other)
		if err != nil {
			return nil, err
		}
		if all = some; certain {
			of &^= object
		}
	}
	for _, n := range other {
		add := func(rule string, index int, kind types, fill func(*node)) {
			if kind&of != 0 {
				all = append(all, b.breach(breachKey{of: n, rule: rule, index: index, types: kind & of}, n, fill))
			}
		}
		n.valueBreaches(add)
		for i := range len(n.prefix) + 1 {
			for _, item := range (conjunction{n}).item(i) {
				add("item", i, array, func(x *node) {
					x.items.min = int32(i + 1)
					x.prefix = append(slices.Repeat([]*node{b.newNode(n.source)}, i), b.negation(item))
				})
			}
			if err := b.budget.Spend(8 + i); err != nil {
				return nil, err
			}
		}
	}
	return all, nil
}

// valueBreaches adds the breaches of the rules that do not look into members.
func (n *node) valueBreaches(add func(rule string, index int, kind types, fill func(*node))) {
	if n.enum != nil {
		add("enum", 0, anyType, func(x *node) { x.unlisted = n.enum })
	}
	if n.lower.at != nil {
		add("minimum", 0, number, func(x *node) { x.upper = bound{n.lower.at, !n.lower.exclusive} })
	}
	if n.upper.at != nil {
		add("maximum", 0, number, func(x *node) { x.lower = bound{n.upper.at, !n.upper.exclusive} })
	}
	for i, pattern := range n.patterns {
		add("pattern", i, text, func(x *node) { x.unmatched = []*value{pattern} })
	}
	for _, kind := range []types{text, array, object} {
		count := *n.count(kind)
		if count.min > 0 {
			add("fewer", 0, kind, func(x *node) { x.count(kind).max = count.min - 1 })
		}
		if count.max < Unbounded {
			add("more", 0, kind, func(x *node) { x.count(kind).min = count.max + 1 })
		}
	}
	if n.branch == nil && n.excluded != nil {
		add("excluded", 0, anyType, func(x *node) { x.allOf = n.excluded })
	}
}

// propertyBreaches lists the ways to fail other by lacking a property or by a property's value. If
// c never writes a property that other requires, that is the only way, and it is certain.
func (b *builder) propertyBreaches(c, other conjunction) (all []*node, certain bool, err error) {
	names, _ := c.names()
	closed := c.closed()
	for _, n := range other {
		if err := b.budget.Spend((len(names) + len(n.names) + 8) * (len(n.required) + 8) / 4); err != nil {
			return nil, false, err
		}
		for _, name := range n.required {
			absent := b.absence(name, object, n)
			if closed && !slices.Contains(names, name) || slices.Contains(c, absent) {
				return []*node{absent}, true, nil
			}
			all = append(all, absent)
		}
		candidates := names
		if !closed {
			candidates = slices.Concat(names, n.names)
		}
		for _, name := range candidates {
			if err := b.budget.Spend((conjunction{n}).matchingCost(name)); err != nil {
				return nil, false, err
			}
			for i, schema := range (conjunction{n}).property(name) {
				all = append(all, b.breach(breachKey{n, "property", name, i, object}, n, func(x *node) {
					x.names, x.required, x.byName = []string{name}, []string{name}, map[string]*node{name: b.negation(schema)}
				}))
			}
		}
	}
	return all, false, nil
}

package schema

import (
	"encoding/binary"
	"slices"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

// conjunction lists schemas that must all hold, leaving their combinators aside.
type conjunction []*node

// key identifies the set of c's schemas. There are finitely many, so recursion ends.
func (c conjunction) key() string {
	ids := make([]int, len(c))
	for i, n := range c {
		ids[i] = n.id
	}
	slices.Sort(ids)
	var key []byte
	for _, id := range ids {
		key = binary.AppendUvarint(key, uint64(id))
	}
	return string(key)
}

// item returns the schemas of an array's item i.
func (c conjunction) item(i int) []*node {
	var schemas []*node
	for _, n := range c {
		if i < len(n.prefix) {
			schemas = append(schemas, n.prefix[i])
		} else if n.rest != nil {
			schemas = append(schemas, n.rest)
		}
	}
	return schemas
}

// property returns the schemas of the named property.
func (c conjunction) property(name string) []*node {
	var schemas []*node
	for _, n := range c {
		schemas = n.appendSchemas(schemas, n.byName[name], func(names *dfa.DFA) bool { return names.Match(name) })
	}
	return schemas
}

type progress uint8

const (
	unexpanded progress = iota
	expanding
	expanded
)

// expandAll returns the alternative ways to satisfy all the schemas.
func (b *builder) expandAll(schemas []*node, depth int) ([]conjunction, error) {
	all := []conjunction{nil}
	for _, n := range schemas {
		alternatives, err := b.expand(n, depth)
		if err != nil {
			return nil, err
		}
		if all, err = b.cross(all, alternatives, n); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// expand returns the alternative ways to satisfy n. Their exclusions are applied later.
func (b *builder) expand(n *node, depth int) (all []conjunction, err error) {
	switch {
	case n.expansion == expanded:
		return n.alternatives, nil
	case n.expansion == expanding:
		return nil, n.source.errorf("refers to itself through $ref with no array or object between")
	case depth > maxDepth:
		return nil, n.source.errorf("passes the limit of %d nested references and combinators", maxDepth)
	}
	n.expansion = expanding
	parts := n.allOf
	if n.ref != nil {
		target, err := b.parseTarget(n.ref)
		if err != nil {
			return nil, err
		}
		parts = append([]*node{target}, parts...)
	}
	if all, err = b.expandAll(parts, depth+1); err != nil {
		return nil, err
	}
	own := conjunction{n}
	if n.tag != nil {
		own = append(own, n.tag)
	} else if n.onlyCombines() {
		own = nil
	}
	if all, err = b.cross(all, []conjunction{own}, n); err != nil {
		return nil, err
	}
	for _, branches := range n.anyOf {
		if all, err = b.choose(all, branches, n, depth+1); err != nil {
			return nil, err
		}
	}
	n.expansion, n.alternatives = expanded, all
	return all, nil
}

// onlyCombines reports whether n says nothing itself. Leaving such schemas out of conjunctions
// lets all the references to a definition share its shapes.
func (n *node) onlyCombines() bool {
	all := span{0, Unbounded}
	return n.types == anyType && n.enum == nil && n.lower.at == nil && n.upper.at == nil &&
		n.length == all && n.items == all && n.properties == all &&
		len(n.multiples)+len(n.patterns)+len(n.formats)+len(n.prefix)+len(n.required) == 0 &&
		len(n.names)+len(n.patterned)+len(n.unlisted)+len(n.unmatched)+len(n.excluded) == 0 && n.unique == nil &&
		!n.declares && n.rest == nil && n.additional == nil && n.keys == nil
}

func (b *builder) parseTarget(ref *value) (*node, error) {
	target, err := ref.resolve()
	if err != nil {
		return nil, err
	}
	return b.parse(target)
}

// choose combines each conjunction of all with each branch.
func (b *builder) choose(all []conjunction, branches []*node, at *node, depth int) ([]conjunction, error) {
	var options []conjunction
	for _, branch := range branches {
		alternatives, err := b.expand(branch, depth)
		if err != nil {
			return nil, err
		}
		if err := b.budget.Spend(8 * len(alternatives)); err != nil {
			return nil, err
		}
		options = append(options, alternatives...)
	}
	return b.cross(all, options, at)
}

// cross joins each of xs with each of ys, without repeats and pairs that share no type.
func (b *builder) cross(xs, ys []conjunction, at *node) ([]conjunction, error) {
	var all []conjunction
	seen := map[string]bool{}
	for _, x := range xs {
		for _, y := range ys {
			if err := b.budget.Spend(16 + (len(x)+4)*(len(y)+4)/2); err != nil {
				return nil, err
			}
			joined, common := slices.Clone(x), anyType
			for _, n := range y {
				if !slices.Contains(x, n) {
					joined = append(joined, n)
				}
			}
			for _, n := range joined {
				common &= n.types
			}
			if key := joined.key(); common != 0 && !seen[key] {
				seen[key], all = true, append(all, joined)
			}
			if len(all) > maxAlternatives {
				return nil, tooManyAlternatives(at)
			}
		}
	}
	return all, nil
}

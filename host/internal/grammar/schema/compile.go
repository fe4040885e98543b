package schema

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/host/internal/grammar/dfa"
)

const (
	maxBytes        = 256 << 10
	maxDepth        = 128
	maxAlternatives = 1024
	maxShapes       = 20_000
	maxPatterns     = 256
)

type builder struct {
	budget    *dfa.Budget
	nodes     map[*value]*node
	nodeCount int
	shapes    []Shape
	unions    map[string]Union    // by conjunction
	scalars   map[string]Union    // by description
	automata  map[string]*dfa.DFA // by pattern or format
	// Containers are filled in turn, and not by recursion, since they may contain themselves.
	unfilled []container
	narrowed map[string][]conjunction // by conjunction
	breached map[breachKey]*node
	splits   map[[2]*dfa.DFA][2]*dfa.DFA
	sets     map[int32]*value // the uniqueItems of each unique array
	// lookahead is how many members deep viable is looking.
	lookahead int
	// cause is the first contradiction seen, to report if the whole schema has no value.
	cause error
}

type container struct {
	shape int32
	of    conjunction
}

// Compile returns the shapes of a JSON Schema. Equal input gives an equal table.
func Compile(budget *dfa.Budget, data []byte) (*Table, error) {
	document, err := decode(data)
	if err != nil {
		return nil, err
	}
	b := &builder{
		budget: budget, nodes: map[*value]*node{}, unions: map[string]Union{}, scalars: map[string]Union{}, automata: map[string]*dfa.DFA{},
		narrowed: map[string][]conjunction{}, breached: map[breachKey]*node{}, splits: map[[2]*dfa.DFA][2]*dfa.DFA{}, sets: map[int32]*value{},
	}
	n, err := b.parse(document)
	if err != nil {
		return nil, err
	}
	root, err := b.union([]*node{n})
	for i := 0; err == nil && i < len(b.unfilled); i++ {
		err = b.fill(b.unfilled[i])
	}
	if err != nil {
		return nil, err
	}
	return b.prune(root)
}

// union returns the shapes of the values that satisfy all the schemas.
func (b *builder) union(schemas []*node) (Union, error) {
	alternatives, before, err := b.alternatives(schemas)
	if err == nil && len(alternatives) == 0 {
		err = checkOverlap(before)
	}
	if err != nil {
		return nil, err
	}
	var all Union
	for _, c := range alternatives {
		key := c.key()
		shapes, ok := b.unions[key]
		if !ok {
			if shapes, err = b.shapesOf(c); err != nil {
				return nil, err
			}
			b.unions[key] = shapes
		}
		all = append(all, shapes...)
	}
	if len(b.shapes) > maxShapes {
		return nil, fmt.Errorf("its distinct values and names pass the limit of %d", maxShapes)
	}
	slices.Sort(all)
	return slices.Compact(all), b.budget.Spend(8 + 2*len(all))
}

func (b *builder) shapesOf(c conjunction) (Union, error) {
	r, err := b.merge(c)
	if err != nil {
		return nil, err
	}
	all, err := b.scalarShapes(&r)
	if err != nil {
		return nil, err
	}
	add := func(kind Kind, count span) {
		id := b.add(Shape{Kind: kind, Min: count.min, Max: count.max})
		all, b.unfilled = append(all, id), append(b.unfilled, container{id, c})
	}
	if r.types&array != 0 {
		add(Array, r.items)
	}
	if r.types&object != 0 {
		add(Object, r.properties)
	}
	return all, nil
}

func (b *builder) scalarShapes(r *rules) (all Union, err error) {
	for _, shapes := range []func(*rules) (Union, error){b.words, b.numbers, b.strings} {
		some, err := shapes(r)
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	return all, nil
}

func (b *builder) add(s Shape) int32 {
	b.shapes = append(b.shapes, s)
	return int32(len(b.shapes) - 1)
}

func (b *builder) fill(c container) (err error) {
	s := b.shapes[c.shape] // a copy, as the slice grows meanwhile
	if s.Kind == Array {
		for _, n := range c.of {
			if n.unique != nil && s.Max > 1 {
				s.Unique, b.sets[c.shape] = true, n.unique
			}
		}
		err = b.fillArray(&s, c.of)
	} else {
		err = b.fillObject(&s, c.of)
	}
	b.shapes[c.shape] = s
	return err
}

func (b *builder) fillArray(s *Shape, c conjunction) (err error) {
	leading := 0
	for _, n := range c {
		leading = max(leading, len(n.prefix))
	}
	if err := b.budget.Spend(leading * (16 + len(c))); err != nil {
		return err
	}
	s.Members = make([]Member, leading)
	for i := range s.Members {
		if s.Members[i].Value, err = b.union(c.item(i)); err != nil {
			return err
		}
	}
	s.Rest, err = b.union(c.item(leading))
	return err
}

func (b *builder) fillObject(s *Shape, c conjunction) (err error) {
	var keys []*node
	for _, n := range c {
		if n.keys != nil {
			keys = append(keys, n.keys)
		}
	}
	names, required := c.names()
	if err := b.budget.Spend(len(names) * (16 + len(c))); err != nil {
		return err
	}
	allowedKeys, err := b.keyShapes(keys, nil, nil)
	if err != nil {
		return err
	}
	for _, name := range names {
		member, err := b.member(c, name, allowedKeys)
		if err != nil {
			return err
		}
		if member.Required = required[name]; member.Required && len(member.Value) == 0 && b.cause == nil {
			b.cause = fmt.Errorf("required property %.80q at %s can have no value", name, c[0].source.pointer())
		}
		s.Members = append(s.Members, member)
	}
	if s.Extras, err = b.extras(c, keys, names); err != nil || len(s.Extras) == 0 {
		return err
	}
	// Additional keys may repeat each other, so only the first is sure to add a property.
	for _, n := range c {
		if int(n.properties.min) > len(required)+1 {
			return cmp.Or(n.source.byName["minProperties"], n.source).errorf("is not supported where it needs more than %d properties, and allows additional ones", len(required)+1)
		}
	}
	return nil
}

// names returns the declared properties in order, then those that only a condition declares, and
// then those that are only required.
func (c conjunction) names() (names []string, required map[string]bool) {
	required, seen := map[string]bool{}, map[string]bool{}
	var conditional, last []string
	for _, n := range c {
		if last = append(last, n.required...); n.conditional {
			conditional = append(conditional, n.names...)
		} else {
			names = append(names, n.names...)
		}
	}
	for _, name := range last {
		required[name] = true
	}
	return slices.DeleteFunc(slices.Concat(names, conditional, last), func(name string) bool {
		repeated := seen[name]
		seen[name] = true
		return repeated
	}), required
}

// member returns a property. It has no value if propertyNames rules its name out.
func (b *builder) member(c conjunction, name string, allowedKeys Union) (Member, error) {
	if err := b.budget.Spend(len(name)*len(allowedKeys) + c.matchingCost(name)); err != nil {
		return Member{}, err
	}
	if !slices.ContainsFunc(allowedKeys, func(id int32) bool { return b.shapes[id].holds(name) }) {
		return Member{}, nil
	}
	spelling := anything()
	spelling.enum = []scalar{{text, name}}
	key, err := b.strings(&spelling)
	if err != nil {
		return Member{}, err
	}
	value, err := b.union(c.property(name))
	return Member{Key: key[0], Value: value}, err
}

// keyShapes returns the shapes of the strings that satisfy the schemas, and that within accepts
// unless it is nil, less some names.
func (b *builder) keyShapes(schemas []*node, within *dfa.DFA, except []string) (Union, error) {
	alternatives, _, err := b.alternatives(schemas)
	if err != nil {
		return nil, err
	}
	var all Union
	for _, c := range alternatives {
		r, err := b.merge(c)
		if err != nil {
			return nil, err
		}
		shapes, err := b.stringsWithin(&r, within, except)
		if err != nil {
			return nil, err
		}
		all = append(all, shapes...)
	}
	return all, nil
}

package schema

import (
	"encoding/json"
	"strconv"
)

// node is one schema object, with its subschemas not yet combined.
type node struct {
	id     int
	source *value
	rules

	prefix []*node
	rest   *node
	unique *value // uniqueItems, if it is true

	conditional bool // it is within "if", "then", "else" or a dependency
	declares    bool // it has "properties", even if empty
	names       []string
	byName      map[string]*node
	required    []string
	patterned   []patterned
	additional  *node
	keys        *node

	ref   *value
	allOf []*node
	anyOf [][]*node // also from oneOf, enum, const, if and dependencies
	// excluded lists schemas that a value must fail, all but branch, which is for a oneOf.
	excluded []*node
	branch   *node
	// tag requires the discriminator of oneOf. It narrows what is generated, not what is valid.
	tag   *node
	isTag bool

	alternatives []conjunction
	expansion    progress
}

func (b *builder) newNode(source *value) *node {
	b.nodeCount++
	return &node{id: b.nodeCount, source: source, rules: anything()}
}

func (b *builder) parse(v *value) (*node, error) {
	if n, ok := b.nodes[v]; ok {
		return n, nil
	}
	n := b.newNode(v)
	b.nodes[v], n.conditional = n, v.isConditional()
	switch {
	case v.token == false:
		n.types = 0
	case v.token != true && !v.isObject():
		return nil, v.errorf("must be a schema: an object, true or false")
	}
	for _, keyword := range v.members {
		for _, parse := range []func(*node, *value) error{
			b.parseCombinator, b.parseCondition, b.parseArray, b.parseObject, parseNumber, parseCount, parseOther,
		} {
			if err := parse(n, keyword); err != nil {
				return nil, err
			}
		}
	}
	return n, nil
}

func (b *builder) parseEach(v *value, parse func(*value) (*node, error)) ([]*node, error) {
	nodes := make([]*node, len(v.members))
	for i, member := range v.members {
		var err error
		if nodes[i], err = parse(member); err != nil {
			return nil, err
		}
	}
	return nodes, nil
}

func (b *builder) parseList(v *value) ([]*node, error) {
	if !v.isArray() {
		return nil, v.errorf("must be an array of schemas")
	}
	return b.parseEach(v, b.parse)
}

func (b *builder) parseCombinator(n *node, v *value) (err error) {
	var branches []*node
	switch v.name {
	case "$ref":
		n.ref = v
	case "allOf":
		n.allOf, err = b.parseList(v)
	case "oneOf":
		branches, err = b.oneOf(v)
	case "anyOf":
		branches, err = b.parseList(v)
	case "enum":
		if !v.isArray() {
			return v.errorf("must be an array")
		}
		branches, err = b.enum(v, v.members)
	case "const":
		branches, err = b.enum(v, []*value{v})
	case "not":
		n.excluded = make([]*node, 1)
		n.excluded[0], err = b.parse(v)
	case "discriminator":
		if name := v.byName["propertyName"]; name != nil && n.source.byName["oneOf"] != nil {
			n.tag = b.newNode(n.source)
			n.tag.isTag, n.tag.required = true, make([]string, 1)
			n.tag.required[0], err = name.text()
		}
	}
	if branches != nil {
		n.anyOf = append(n.anyOf, branches)
	}
	return err
}

// oneOf returns for each branch the schema of the values that fit it and no other.
func (b *builder) oneOf(v *value) ([]*node, error) {
	branches, err := b.parseList(v)
	only := make([]*node, len(branches))
	for i, branch := range branches {
		only[i] = b.all(v, branch)
		only[i].excluded, only[i].branch = branches, branch
	}
	return only, err
}

// all returns the schema of the values that satisfy all the parts.
func (b *builder) all(source *value, parts ...*node) *node {
	n := b.newNode(source)
	n.allOf = parts
	return n
}

// enum returns one schema for the scalars among values, and one for each array or object.
func (b *builder) enum(source *value, values []*value) ([]*node, error) {
	scalars := b.newNode(source)
	scalars.enum = []scalar{}
	branches := []*node{scalars}
	for _, v := range values {
		n, err := b.constant(v)
		if err != nil {
			return nil, err
		}
		if scalars.enum = append(scalars.enum, n.enum...); n.enum == nil {
			branches = append(branches, n)
		}
	}
	return branches, nil
}

// constant returns the schema that allows only v.
func (b *builder) constant(v *value) (*node, error) {
	n := b.newNode(v)
	members, err := b.parseEach(v, b.constant)
	if err != nil {
		return nil, err
	}
	switch token := v.token.(type) {
	case nil:
		n.enum = []scalar{{null, "null"}}
	case bool:
		n.enum = []scalar{{boolean, strconv.FormatBool(token)}}
	case string:
		n.enum = []scalar{{text, token}}
	case json.Number:
		r, err := v.number()
		if err != nil {
			return nil, err
		}
		if n.enum = []scalar{{fraction, decimal(r)}}; r.IsInt() {
			n.enum[0].typ = integer
		}
	}
	if v.isArray() {
		n.types, n.prefix, n.items = array, members, span{int32(len(members)), int32(len(members))}
	} else if v.isObject() {
		n.declare(v, members)
		n.types, n.required, n.additional = object, n.names, b.newNode(v)
		n.additional.types = 0
	}
	return n, nil
}

func (n *node) declare(properties *value, schemas []*node) {
	n.declares, n.byName = true, map[string]*node{}
	for i, member := range properties.members {
		n.names, n.byName[member.name] = append(n.names, member.name), schemas[i]
	}
}

func (b *builder) parseArray(n *node, v *value) (err error) {
	// Before draft 2020-12, a tuple is an array under items, followed by additionalItems.
	items := n.source.byName["items"]
	tuple := items != nil && items.isArray()
	switch {
	case v.name == "prefixItems" && tuple:
		return v.errorf(`conflicts with an array under "items"`)
	case v.name == "prefixItems", v == items && tuple:
		n.prefix, err = b.parseList(v)
	case v == items, v.name == "additionalItems" && tuple:
		n.rest, err = b.parse(v)
	case v.name == "uniqueItems" && v.token == true:
		n.unique = v
	case v.name == "uniqueItems" && v.token != false:
		return v.errorf("must be true or false")
	}
	return err
}

func (b *builder) parseObject(n *node, v *value) (err error) {
	switch v.name {
	case "properties":
		if !v.isObject() {
			return v.errorf("must be an object")
		}
		schemas, err := b.parseEach(v, b.parse)
		if err != nil {
			return err
		}
		n.declare(v, schemas)
	case "required":
		n.required, err = v.names()
	case "patternProperties":
		if !v.isObject() {
			return v.errorf("must be an object")
		}
		n.patterned = make([]patterned, len(v.members))
		for i, member := range v.members {
			if n.patterned[i].names, err = b.pattern(v, member.name); err != nil {
				return err
			}
			if n.patterned[i].schema, err = b.parse(member); err != nil {
				return err
			}
		}
	case "additionalProperties":
		n.additional, err = b.parse(v)
	case "propertyNames":
		n.keys, err = b.parse(v)
	}
	return err
}

func parseNumber(n *node, v *value) error {
	limit, side, flag := &n.lower, above, "exclusiveMinimum"
	switch v.name {
	case "multipleOf":
		n.multiples = append(n.multiples, v)
		return nil
	case "maximum", "exclusiveMaximum":
		limit, side, flag = &n.upper, below, "exclusiveMaximum"
	case "minimum", "exclusiveMinimum":
	default:
		return nil
	}
	// In draft 4 and OpenAPI 3.0, the exclusive keyword is a flag on the inclusive one.
	if _, isFlag := v.token.(bool); isFlag && v.name == flag {
		return nil
	}
	at, err := v.number()
	exclusive := n.source.byName[flag]
	*limit = limit.and(bound{at, exclusive == v || exclusive != nil && exclusive.token == true}, side)
	return err
}

func parseCount(n *node, v *value) (err error) {
	switch v.name {
	case "minLength":
		n.length.min, err = v.count()
	case "maxLength":
		n.length.max, err = v.count()
	case "minItems":
		n.items.min, err = v.count()
	case "maxItems":
		n.items.max, err = v.count()
	case "minProperties":
		n.properties.min, err = v.count()
	case "maxProperties":
		n.properties.max, err = v.count()
	}
	return err
}

// parseOther refuses each assertion of any draft that is not enforced. All other keywords are
// annotations, or have no effect without one of these.
func parseOther(n *node, v *value) (err error) {
	switch v.name {
	case "type":
		return parseType(n, v)
	case "pattern":
		n.patterns = append(n.patterns, v)
		_, err = v.text()
	case "format":
		n.formats = append(n.formats, v)
		_, err = v.text()
	case "contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends":
		return v.errorf("is not supported")
	}
	return err
}

func parseType(n *node, v *value) error {
	names := []*value{v}
	if v.isArray() {
		names = v.members
	}
	known := map[json.Token]types{
		"null": null, "boolean": boolean, "integer": integer, "number": number, "string": text, "array": array, "object": object,
	}
	var listed types
	for _, name := range names {
		if known[name.token] == 0 {
			return v.errorf("must name null, boolean, integer, number, string, array or object")
		}
		listed |= known[name.token]
	}
	n.types &= listed
	return nil
}

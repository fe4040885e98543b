package turn

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// Several dialects write each argument as bare text between tags. Only the tool's
// schema then says whether 1 is a number or a string.

// types is a set of JSON's types.
type types uint8

const (
	stringType types = 1 << iota
	nullType
	booleanType
	numberType
	arrayType
	objectType
	// jsonText stands alone, for an argument that a constraint has the model write as JSON.
	jsonText
	anyType = jsonText - 1

	// maxTypeDepth bounds the references and alternatives that are followed to find a type.
	maxTypeDepth = 8
	// A schema that is larger, or has more alternatives, is not written as bare text.
	maxBareSchemaBytes, maxAlternatives = 16 << 10, 8
)

func typeNamed(name string) types {
	return map[string]types{
		"string": stringType, "null": nullType, "boolean": booleanType, "integer": numberType, "number": numberType,
		"array": arrayType, "object": objectType,
	}[name]
}

// typeOf returns the type of a valid JSON text.
func typeOf(value string) types {
	if i := strings.IndexByte(`"ntf[{`, value[0]); i >= 0 {
		return []types{stringType, nullType, booleanType, booleanType, arrayType, objectType}[i]
	}
	return numberType
}

// toolSchema is the schema of a tool's parameters, indexed for following references.
type toolSchema struct {
	root        gjson.Result
	definitions map[string]gjson.Result
	known       map[string]types // by reference
}

func newToolSchema(parameters string) *toolSchema {
	t := &toolSchema{root: gjson.Parse(parameters), definitions: map[string]gjson.Result{}, known: map[string]types{}}
	for _, section := range []string{"$defs", "definitions"} {
		for name, definition := range t.root.Get(section).ForEach {
			t.definitions["#/"+section+"/"+name.Str] = definition
		}
	}
	if target, ok := t.definitions[t.root.Get("$ref").Str]; ok {
		t.root = target
	}
	return t
}

// types returns the types that a part of the schema may allow.
func (t *toolSchema) types(schema gjson.Result, depth int) types {
	allowed := anyType
	if depth == maxTypeDepth {
		return allowed
	}
	for keyword, value := range schema.ForEach {
		var some types
		switch keyword.Str {
		case "type":
			for _, name := range value.Array() {
				some |= typeNamed(name.Str)
			}
		case "const":
			some = typeOf(value.Raw)
		case "enum":
			for _, member := range value.Array() {
				some |= typeOf(member.Raw)
			}
		case "anyOf", "oneOf", "allOf":
			for _, alternative := range value.Array() {
				some |= t.types(alternative, depth+1)
			}
		case "$ref":
			if some = t.known[value.Str]; some == 0 {
				t.known[value.Str] = anyType // A reference may lead back to itself.
				some = t.types(t.definitions[value.Str], depth+1)
				t.known[value.Str] = some
			}
		}
		if allowed&some != 0 {
			allowed &= some
		}
	}
	return allowed
}

// bareText describes an argument that a constraint can leave as text: one that is any
// string or one of some, and perhaps null. Any other string is written in quotes, so
// that its pattern or length can be enforced.
type bareText struct {
	bare, free, null bool
	texts            []string
}

func (t *toolSchema) bareText(schema gjson.Result) (b bareText) {
	steps := maxAlternatives
	b.bare = t.gather(schema, &b, &steps) && (b.free || len(b.texts) > 0)
	return b
}

// gather adds to b what a schema allows, and reports false if text cannot stand for that.
func (t *toolSchema) gather(schema gjson.Result, b *bareText, steps *int) bool {
	if *steps--; *steps < 0 || len(schema.Raw) > maxBareSchemaBytes {
		return false
	}
	var alternatives, members []gjson.Result
	for keyword, value := range schema.ForEach {
		switch keyword.Str {
		case "type", "title", "description", "default", "examples", "deprecated", "$comment":
		case "enum", "const":
			if members != nil {
				return false
			}
			members = value.Array()
		case "anyOf":
			alternatives = append(alternatives, value.Array()...)
		case "$ref":
			alternatives = append(alternatives, t.definitions[value.Str])
		default:
			return false
		}
	}
	allowed := t.types(schema, 0)
	if alternatives != nil {
		return members == nil && !schema.Get("type").Exists() &&
			!slices.ContainsFunc(alternatives, func(alternative gjson.Result) bool { return !t.gather(alternative, b, steps) })
	}
	for _, member := range members {
		if member.Type == gjson.String {
			b.texts = append(b.texts, member.Str)
		}
	}
	b.free, b.null = b.free || members == nil && allowed&stringType != 0, b.null || allowed&nullType != 0
	return allowed&^(stringType|nullType) == 0
}

// typesOf returns the types that an argument may have. Each schema is read once.
func (s *syntax) typesOf(tool, key string) types {
	if s.types[tool] == nil && s.offers(tool) {
		schema, found := newToolSchema(s.tools[tool]), map[string]types{}
		for name, property := range schema.root.Get("properties").ForEach {
			if found[name.Str] = schema.types(property, 0); s.enforced[tool] && !schema.bareText(property).bare {
				found[name.Str] = jsonText
			}
		}
		s.types[tool] = found
	}
	if allowed, declared := s.types[tool][key]; declared {
		return allowed
	}
	return anyType
}

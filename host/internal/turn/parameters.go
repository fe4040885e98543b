package turn

import (
	"encoding/json"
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
	anyType = 1<<iota - 1

	// maxTypeDepth bounds the references and alternatives that are followed to find a type.
	maxTypeDepth = 8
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
	allowed := types(anyType)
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

// typesOf returns the types that an argument may have. Each schema is read once.
func (s *syntax) typesOf(tool, key string) types {
	if s.types[tool] == nil && s.offers(tool) {
		schema, found := newToolSchema(s.tools[tool]), map[string]types{}
		for name, property := range schema.root.Get("properties").ForEach {
			found[name.Str] = schema.types(property, 0)
		}
		s.types[tool] = found
	}
	if allowed, declared := s.types[tool][key]; declared {
		return allowed
	}
	return anyType
}

// parameters writes the object of a call whose arguments come one by one.
type parameters struct {
	*scanner
	tool  string
	count int
}

func startParameters(s *scanner, tool string) *parameters {
	s.startCall(tool)
	s.arguments("{")
	return &parameters{scanner: s, tool: tool}
}

// key begins an argument, and returns the types that the schema allows it.
func (p *parameters) key(key string) types {
	if p.count++; p.count > 1 {
		p.arguments(", ")
	}
	p.arguments(`"` + escape(key) + `": `)
	return p.typesOf(p.tool, key)
}

// value reads bare text up to one of the tags, which it leaves unread, and reports
// whether it came. Text that has none of the allowed types stays a string.
func (p *parameters) value(allowed types, ends ...string) bool {
	isNull := func() bool { return p.accept("null", "None") != "" && p.peek(ends...) != "" }
	switch {
	case allowed&nullType != 0 && p.try(isNull):
		p.arguments("null")
	case allowed&^nullType == stringType:
		p.arguments(`"`)
		if p.until(func(text string) { p.arguments(escape(text)) }, ends...) == "" {
			return false
		}
		p.arguments(`"`)
	case allowed&stringType == 0 && p.try(func() bool { p.skip(space); return p.peek("[", "{") != "" }):
		if !p.literal(p.arguments) {
			return false
		}
		for p.peek(ends...) == "" {
			if p.accept(" ", "\n") == "" {
				return false
			}
		}
	default:
		var text []byte
		whole := p.until(func(more string) { text = append(text, more...) }, ends...) != ""
		p.arguments(typed(string(text), allowed))
		return whole
	}
	return true
}

// typed returns bare text as JSON, of an allowed type other than string if it has one.
func typed(text string, allowed types) string {
	value := jsonWord(strings.Trim(text, space))
	if json.Valid([]byte(value)) && (allowed&stringType == 0 || typeOf(value)&allowed&^stringType != 0) {
		return value
	}
	return `"` + escape(text) + `"`
}

// end ends the call if one of the tags comes next, which it leaves unread.
func (p *parameters) end(tags ...string) {
	if p.skip(space); p.peek(tags...) != "" {
		p.arguments("}")
		p.endCall()
	}
}

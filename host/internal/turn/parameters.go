package turn

import (
	"encoding/json"
	"strings"
)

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
	case allowed == jsonText, allowed&stringType == 0 && p.try(func() bool { p.skip(space); return p.peek("[", "{") != "" }):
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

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
	// closer, if set, is the tag that closes a value, and next lists those that may follow
	// it. Nothing escapes a closer within a value, so only what follows tells the two apart.
	closer string
	next   []string
}

func startParameters(s *scanner, tool, closer string, next ...string) *parameters {
	s.startCall(tool)
	s.arguments("{")
	return &parameters{scanner: s, tool: tool, closer: closer, next: next}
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
	isNull := func() bool { return p.accept("null", "None") != "" && p.endsValue(p.peek(ends...)) }
	switch {
	case allowed&nullType != 0 && p.try(isNull):
		p.arguments("null")
	case allowed&^nullType == stringType:
		p.arguments(`"`)
		if !p.bare(func(text string) { p.arguments(escape(text)) }, ends) {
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
		whole := p.bare(func(more string) { text = append(text, more...) }, ends)
		p.arguments(typed(string(text), allowed))
		return whole
	}
	return true
}

// bare passes text to sink up to the end of the value, and reports whether that came.
func (p *parameters) bare(sink func(string), ends []string) bool {
	for {
		tag := p.until(sink, ends...)
		if tag == "" || p.endsValue(tag) {
			return tag != ""
		}
		sink(p.accept(tag))
	}
}

// endsValue reports whether a tag that comes next ends the value. It consumes nothing.
func (p *parameters) endsValue(tag string) bool {
	ends := tag != ""
	if ends && strings.TrimLeft(tag, space) == p.closer {
		p.try(func() bool { p.accept(tag); ends = p.leadsTo(p.next...); return false })
	}
	return ends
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

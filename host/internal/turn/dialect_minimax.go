package turn

import (
	"fmt"

	"github.com/belay-engine/belay/host"
)

// miniMaxM2 is the dialect of MiniMax-M2. Within <minimax:tool_call> tags, each call is
//
//	<invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>
func miniMaxM2() dialect {
	return section{
		begin: "<minimax:tool_call>", end: "</minimax:tool_call>", callBegin: "<invoke name=",
		readCall: func(s *scanner) bool { return readInvoke(s, "") },
		form:     func(f *former) host.Part { return invoke(f, "") },
	}.dialect(dialect{names: []string{"minimax_m2"}, signature: `<minimax:tool_call>`})
}

// miniMaxAppendThink leaves the reasoning in the content, with the tag that the prompt
// has opened, for clients that send only content back.
func miniMaxAppendThink() dialect {
	d := think()
	d.names, d.signature = []string{"minimax_m2_append_think"}, ""
	d.readReasoning = func(s *scanner) {
		if s.thinking == thinks {
			s.text(d.open + "\n")
		}
	}
	return d
}

// readInvoke reads an invoke element from its name on. prefix begins each element's name.
func readInvoke(s *scanner, prefix string) bool {
	attribute := func() string {
		s.accept(`"`, "'")
		value := s.word(`"'>`)
		s.accept(`"`, "'")
		return value
	}
	parameter, endParameter, endInvoke := "<"+prefix+"parameter name=", "</"+prefix+"parameter>", "</"+prefix+"invoke>"
	name := attribute()
	if name == "" || s.accept(">") == "" || !s.leadsTo(parameter, endInvoke) {
		return false
	}
	p := startParameters(s, name, endParameter, parameter, endInvoke)
	for s.skip(space); s.accept(parameter) != ""; s.skip(space) {
		allowed := p.key(attribute())
		if s.accept(` string="true"`) != "" {
			allowed = stringType
		} else if s.accept(` string="false"`) != "" && allowed != jsonText {
			allowed = anyType &^ stringType
		}
		if s.accept(">") == "" || !p.value(allowed, endParameter) {
			return true
		}
		s.accept(endParameter)
	}
	p.end(endInvoke)
	s.closes(endInvoke)
	return true
}

// invoke is the form that [readInvoke] reads. With a prefix, parameters state their type.
func invoke(f *former, prefix string) host.Part {
	end := "</" + prefix + "parameter>"
	form := parameterForm{tail: markup(end), ends: []string{end}, head: func(key host.Part, bare bool) host.Part {
		attribute := ""
		if prefix != "" {
			attribute = fmt.Sprintf(` string="%t"`, bare)
		}
		return sequence(markup("\n<"+prefix+`parameter name="`), key, literal(`"`+attribute+">"))
	}}
	call := f.anyTool(func(t Tool) host.Part { return sequence(f.name(t), literal(`">`), f.parameters(t, form)) })
	return sequence(literal(`"`), call, newline(), markup("\n</"+prefix+"invoke>"))
}

package turn

import "github.com/belay-engine/belay/host"

// qwen3Coder is the dialect of Qwen3-Coder and of Qwen3.5 and later. A newline pads each tag.
//
//	<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
func qwen3Coder() dialect {
	return section{
		begin: "<tool_call>", end: "</tool_call>", single: true,
		callBegin: "<function=", readCall: readQwenFunction, form: qwenFunction,
	}.dialect(dialect{
		names: []string{"qwen3_coder", "qwen3_xml"}, signature: `<tool_call>\s*<function=`,
	})
}

func readQwenFunction(s *scanner) bool {
	name, next := s.word(">"), []string{"<parameter=", "</function>", "</tool_call>"}
	if name == "" || s.accept(">") == "" || !s.leadsTo(next...) {
		return false
	}
	p := startParameters(s, name, "</parameter>", next...)
	for s.skip(space); s.accept("<parameter=") != ""; s.skip(space) {
		allowed := p.key(s.word(">"))
		s.accept(">\n", ">")
		if !p.value(allowed, qwenValueEnds()...) {
			return true
		}
		s.accept("\n</parameter>", "</parameter>")
	}
	p.end("</function>", "</tool_call>")
	s.closes("</function>")
	return true
}

// qwenValueEnds allows for the model's forgetting to close a parameter.
func qwenValueEnds() []string {
	return []string{"\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>\n</tool_call>"}
}

func qwenFunction(f *former) host.Part {
	form := parameterForm{
		head: func(key host.Part, _ bool) host.Part { return sequence(literal("<parameter="), key, literal(">\n")) },
		tail: markup("\n</parameter>\n"), ends: qwenValueEnds(),
	}
	return sequence(f.anyTool(func(t Tool) host.Part { return sequence(f.name(t), literal(">\n"), f.parameters(t, form)) }), markup("</function>"))
}

package turn

import "github.com/belay-engine/belay/host"

// glm is the dialect of GLM-4.5 and later. Before 4.7, a newline follows each part.
//
//	<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
func glm() dialect {
	return section{begin: "<tool_call>", end: "</tool_call>", single: true, readCall: readGLMCall, form: glmCall}.dialect(dialect{
		names: []string{"glm45", "glm47"}, signature: `<tool_call>[^<]*<arg_key>`,
		tags: []string{"<arg_key></arg_key>", "<arg_value></arg_value>"},
	})
}

func readGLMCall(s *scanner) bool {
	name := s.word("{")
	if s.skip(space); name == "" || s.peek("<arg_key>", "</tool_call>") == "" {
		return false
	}
	p := startParameters(s, name, "</arg_value>", "<arg_key>", "</tool_call>")
	for ; s.accept("<arg_key>") != ""; s.skip(space) {
		allowed := p.key(s.word(""))
		s.accept("</arg_key>")
		if s.skip(space); s.accept("<arg_value>") == "" || !p.value(allowed, "</arg_value>") {
			return true
		}
		s.accept("</arg_value>")
	}
	p.end("</tool_call>")
	return true
}

func glmCall(f *former) host.Part {
	form := parameterForm{
		head: func(key host.Part, _ bool) host.Part {
			return sequence(newline(), markup("<arg_key>"), key, markup("</arg_key>"), newline(), markup("<arg_value>"))
		},
		tail: markup("</arg_value>"), ends: []string{"</arg_value>"},
	}
	return f.anyTool(func(t Tool) host.Part { return sequence(f.name(t), f.parameters(t, form)) })
}

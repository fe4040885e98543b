package turn

// qwen3Coder is the dialect of Qwen3-Coder and of Qwen3.5 and later. A newline pads each tag.
//
//	<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
func qwen3Coder() dialect {
	return section{begin: "<tool_call>", end: "</tool_call>", callBegin: "<function=", readCall: readQwenFunction}.dialect(dialect{
		names: []string{"qwen3_coder", "qwen3_xml"}, signature: `<tool_call>\s*<function=`,
	})
}

func readQwenFunction(s *scanner) bool {
	name := s.word(">")
	if name == "" || s.accept(">") == "" {
		return false
	}
	p := startParameters(s, name)
	for s.skip(space); s.accept("<parameter=") != ""; s.skip(space) {
		allowed := p.key(s.word(">"))
		s.accept(">\n", ">")
		// The model at times forgets to close a parameter.
		if !p.value(allowed, "\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>\n</tool_call>") {
			return true
		}
		s.accept("\n</parameter>", "</parameter>")
	}
	p.end("</function>", "</tool_call>")
	s.closes("</function>")
	return true
}

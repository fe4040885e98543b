package turn

const pythonStart, pythonEnd = "<|python_start|>", "<|python_end|>"

// pythonic is the dialect of Llama 3.2 and 4 under a template that asks for Python:
// [NAME(KEY=VALUE, ...), ...]. The list begins the reply, or follows a tag.
func pythonic() dialect {
	return dialect{
		// Other families put such a list between tags of their own.
		names: []string{"pythonic", "llama4_pythonic"}, signature: `([^>]|<\|python_start\|>)\[probe\(depth=`,
		tags: []string{pythonStart, pythonEnd, pythonTag}, openers: []string{pythonStart, pythonTag}, readCalls: readPythonic,
	}
}

func readPythonic(s *scanner) {
	for more := true; more; more = s.until(s.text, s.calls.openers...) != "" {
		called := s.orText(func() bool {
			s.skip(space)
			s.accept(s.calls.openers...)
			s.skip(space)
			return s.accept("[") != "" && readPythonCall(s)
		})
		for called {
			if s.skip(space + ","); s.closes("]") {
				s.try(func() bool { s.skip(space); return s.closes(pythonEnd) })
				break
			}
			called = s.orText(func() bool { return readPythonCall(s) })
		}
	}
}

// readPythonCall reads a call of an offered tool, which nothing else tells from prose.
func readPythonCall(s *scanner) bool {
	s.skip(space)
	name := s.word("(]")
	if !s.offers(name) || s.accept("(") == "" {
		return false
	}
	p := startParameters(s, name)
	for s.skip(space); s.has(1) && s.peek(")") == ""; s.skip(space + ",") {
		var key string
		if !s.orText(func() bool { key = s.word("=,)"); return s.accept("=") != "" }) || !readPythonValue(p, p.key(key)) {
			return true
		}
	}
	p.end(")")
	s.accept(")")
	return true
}

// readPythonValue also reads what the templates of these models make of past calls: one
// quotes every value, and one none.
func readPythonValue(p *parameters, allowed types) bool {
	switch p.skip(space); {
	case p.peek(`"`, "'") != "" && allowed&stringType == 0:
		value, ok := readValue(p.scanner)
		p.arguments(typed(value.Str, allowed))
		return ok
	case p.peek(`"`, "'", "[", "{", "(") != "":
		return p.literal(p.arguments)
	case allowed&^nullType == stringType:
		allowed |= nullType
	}
	return p.value(allowed, ",", ")")
}

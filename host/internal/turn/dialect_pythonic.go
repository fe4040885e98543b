package turn

import (
	"slices"

	"github.com/belay-engine/belay/host"
)

const pythonStart, pythonEnd = "<|python_start|>", "<|python_end|>"

// pythonic is the dialect of Llama 3.2 and 4 under a template that asks for Python:
// [NAME(KEY=VALUE, ...), ...]. The list begins the reply, or follows a tag.
func pythonic() dialect {
	return dialect{
		// Other families put such a list between tags of their own.
		names: []string{"pythonic", "llama4_pythonic"}, signature: `([^>]|<\|python_start\|>)\[probe\(depth=`,
		tags: []string{pythonStart, pythonEnd, pythonTag}, openers: []string{pythonStart, pythonTag}, readCalls: readPythonic,
		form: pythonList, untagged: func(tools []Tool) (beginnings []string) {
			for _, t := range tools {
				beginnings = append(beginnings, "["+t.Name+"(")
			}
			return beginnings
		},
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
	p := startParameters(s, name, "")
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
	case allowed == jsonText:
		return p.literal(p.arguments)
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

func pythonList(f *former) host.Part {
	call := f.anyTool(func(t Tool) host.Part { return sequence(f.name(t), literal("("), pythonArguments(f, t), literal(")")) })
	return sequence(
		optional(anyOf(markup(pythonStart), markup(pythonTag))),
		literal("["), f.calls(call, literal(", ")), literal("]"), optional(markup(pythonEnd)),
	)
}

// pythonArguments has values in JSON, which is Python but for its three constants.
func pythonArguments(f *former, t Tool) host.Part {
	comma := host.Part{Regex: `, ?`}
	arguments, open := f.arguments(t)
	if open {
		value := anyOf(host.Part{JSONSchema: []byte("{}")}, host.Part{Regex: `True|False|None|'([^'\\]|\\.)*'`})
		pair := sequence(host.Part{Regex: `\w+=`}, value)
		return optional(pair, zeroOrMore(comma, pair))
	}
	if len(arguments) == 0 {
		return host.Part{}
	}
	return host.Part{Optional: !anyRequired(arguments), Sequence: []host.Part{someArguments(arguments, comma)}}
}

// someArguments is at least one of the arguments, in their order. Any optional one may come
// first, without a comma. Halving the list keeps the form from growing with its square.
func someArguments(arguments []argument, comma host.Part) host.Part {
	pair := func(a argument) host.Part { return sequence(literal(a.key+"="), a.value) }
	if len(arguments) == 1 {
		return pair(arguments[0])
	}
	front, back := arguments[:len(arguments)/2], arguments[len(arguments)/2:]
	begun := sequence(someArguments(front, comma))
	for _, a := range back {
		begun.Sequence = append(begun.Sequence, host.Part{Optional: !a.required, Sequence: []host.Part{comma, pair(a)}})
	}
	if anyRequired(front) {
		return begun
	}
	return anyOf(begun, someArguments(back, comma))
}

func anyRequired(arguments []argument) bool {
	return slices.ContainsFunc(arguments, func(a argument) bool { return a.required })
}

package turn

import "github.com/belay-engine/belay/host"

const pythonTag = "<|python_tag|>"

// llama3JSON is the dialect of Llama 3 and 4: JSON objects, which may be separated by
// semicolons or stand in a list. They begin the reply, or follow <|python_tag|>.
func llama3JSON() dialect {
	return dialect{
		names: []string{"llama3_json", "llama4_json"}, signature: `"name":\s*"probe",\s*"parameters":\s*\{\s*"depth"`,
		tags: []string{pythonTag}, openers: []string{pythonTag}, readCalls: readJSONLists,
		untagged: argumentKeys,
		form: func(f *former) host.Part {
			return sequence(optional(markup(pythonTag)), anyOf(f.calls(f.jsonCall(), sequence(literal(";"), gap())), f.jsonList()))
		},
	}
}

// bareJSON is the dialect of forced calls for a model that has none of its own.
func bareJSON() dialect {
	return dialect{readCalls: readJSONLists, form: func(f *former) host.Part {
		if f.many {
			return f.jsonList()
		}
		return f.jsonCall()
	}}
}

func argumentKeys([]Tool) []string { return []string{`"arguments":`, `"parameters":`} }

// readJSONLists reads JSON calls at the start of the reply, and after each opener.
func readJSONLists(s *scanner) {
	s.orText(func() bool { return readJSONCalls(s, false) })
	for s.until(s.text, s.calls.openers...) != "" {
		s.orText(func() bool { s.accept(s.calls.openers...); return readJSONCalls(s, true) })
	}
}

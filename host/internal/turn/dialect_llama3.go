package turn

import "github.com/belay-engine/belay/host"

// llama3JSON is the dialect of Llama 3 and 4: the reply begins with JSON objects,
// which may be separated by semicolons or stand in an array.
func llama3JSON() dialect {
	return dialect{
		names: []string{"llama3_json", "llama4_json"}, signature: `"name":\s*"probe",\s*"parameters":\s*\{\s*"depth"`,
		readCalls: readLlama3,
		forceCalls: func(tools []Tool, many bool) (host.Constraint, error) {
			schema, err := marshal("tools", callSchema(tools, many))
			return host.Constraint{JSONSchema: schema}, err
		},
	}
}

func readLlama3(s *scanner) {
	const pythonTag, filler = "<|python_tag|>", space + ";,[]"
	skipFiller := func() {
		for s.skip(filler); s.accept(pythonTag) != ""; {
			s.skip(filler)
		}
	}
	for s.orText(func() bool { skipFiller(); return readJSONCall(s, false) }) {
		// What follows the last call is dropped if it only closes it.
		if s.try(func() bool { skipFiller(); return s.endsWithin(pythonTag) }) {
			return
		}
	}
}

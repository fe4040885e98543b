package turn

// hermes is the dialect of Hermes, Qwen2.5 and Qwen3: each call is a JSON object
// within <tool_call> tags, anywhere in the reply.
func hermes() dialect {
	// The quote tells it from GLM's instruction, <tool_call>{function-name}.
	return dialect{names: []string{"hermes"}, signature: `<tool_call>\s*\{+\s*\\?["']`, special: true, readCalls: readHermes}
}

func readHermes(s *scanner) {
	const begin, end = "<tool_call>", "</tool_call>"
	for s.until(s.text, begin) != "" {
		called := s.orText(func() bool {
			s.accept(begin)
			s.skip(space)
			return readJSONCall(s, true)
		})
		if called {
			s.orText(func() bool {
				s.skip(space)
				return s.accept(end) != "" || s.endsWithin(end)
			})
		}
	}
}

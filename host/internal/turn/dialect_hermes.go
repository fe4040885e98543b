package turn

// hermes is the dialect of Hermes, Qwen2.5, Qwen3 and Granite 4: each call is a JSON
// object within <tool_call> tags, anywhere in the reply.
func hermes() dialect {
	return section{
		begin: "<tool_call>", end: "</tool_call>", single: true,
		form: (*former).jsonCall, readCall: readHermesCall,
	}.dialect(dialect{
		// The quote tells it from GLM's instruction, <tool_call>{function-name}.
		names: []string{"hermes", "qwen3_json", "granite4"}, signature: `<tool_call>\s*\{+\s*\\?["']`,
	})
}

func readHermesCall(s *scanner) bool {
	if !readJSONCall(s, true) {
		return false
	}
	// A brace too many would make content of itself and of the closing tag.
	s.try(func() bool { s.skip(space + "}"); return s.peek("</tool_call>") != "" })
	return true
}

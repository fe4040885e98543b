package turn

// hermes is the dialect of Hermes, Qwen2.5, Qwen3 and Granite 4: each call is a JSON
// object within <tool_call> tags, anywhere in the reply.
func hermes() dialect {
	return section{
		begin: "<tool_call>", end: "</tool_call>", single: true,
		form:     (*former).jsonCall,
		readCall: func(s *scanner) bool { return readJSONCall(s, true) },
	}.dialect(dialect{
		// The quote tells it from GLM's instruction, <tool_call>{function-name}.
		names: []string{"hermes", "qwen3_json", "granite4"}, signature: `<tool_call>\s*\{+\s*\\?["']`,
	})
}

package turn

func kimiFamily() family {
	const rest = `<|tool_call_argument_begin|>{"c": "red"}<|tool_call_end|>`
	return family{
		"<|tool_calls_section_begin|>",
		"<|tool_calls_section_begin|><|tool_call_begin|>functions.paint:0" + rest + "<|tool_call_begin|>functions.paint:1" + rest + "<|tool_calls_section_end|>",
		[]example{
			reply("spaces, and a dot in the name", "So. <|tool_calls_section_begin|>\n<|tool_call_begin|> functions.a.b:12 <|tool_call_argument_begin|> {} <|tool_call_end|>\n<|tool_calls_section_end|>",
				said("So."), called("a.b", "{}")),
		},
	}
}

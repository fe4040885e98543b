package turn

func graniteFamily() family {
	return family{"respond with <|tool_call|> followed by a JSON list", "<|tool_call|>[" + red + ", " + red + "]", []example{
		untouched("a list of other things", `[{"name": "Ada"}]`),
		reply("indented, after prose", "So. <tool_call> [\n  {\n    \"name\": \"f\",\n    \"arguments\": {}\n  }\n]", said("So."), called("f", "{}")),
		reply("no tag", "["+red+"]", paint()),
		reply("the name last", `<|tool_call|>[{"arguments": {"c": "red"}, "name": "paint"}]`, paint()),
	}}
}

func graniteReasoningFamily() family {
	return family{template: "after 'Here is my thought process:'", examples: []example{
		untouched("no thinking", "Here is my cat.").when(mayThink),
		reply("in words", "Here's my thought process:\n\na\n\nHere is my response: b", thought("a"), said("b")).when(mayThink),
		reply("in tags", "<think>a</think><response>b</response>", thought("a"), said("b")).when(mayThink),
	}}
}

package turn

func hermesFamily() family {
	return family{"<tool_call>\n" + `{"name": "probe", "arguments": {"depth": 1}}` + "\n</tool_call>", tagged + "\n" + tagged, []example{
		untouched("text", " a < b <tool_c \n<tool"),
		untouched("broken JSON", `a <tool_call>{"name": paint}</tool_call> `),
		untouched("no name", `<tool_call>{"arguments": {}}</tool_call>`),
		untouched("arguments that are no object", `<tool_call>{"name": "f", "arguments": [1]}</tool_call>`),
		untouched("unfinished", `<tool_call> {"name": "pa`),
		reply("a brace too many", "<tool_call>"+red+"}\n</tool_call>", paint()),
		reply("two calls", tagged+"\n"+tagged+"\n", paint(), paint()),
		reply("text around", "好.\n\n"+tagged+"\nDone. ", said("好."), paint(), said("\nDone. ")),
		reply("no closing tags", "<tool_call>"+red+"\n<tool_call>"+red+"</tool_c", paint(), paint()),
		reply("a sound call after a broken one", `<tool_call>{"a":{</tool_call>`+tagged, said(`<tool_call>{"a":{</tool_call>`), paint()),
		reply("tags within a string", `<tool_call>{"arguments":{"s":"}\"</tool_call>\\"},"name":"f"}</tool_call>`, called("f", `{"s":"}\"</tool_call>\\"}`)),
		reply("no arguments", `<tool_call>{"name":"f"}</tool_call>`, called("f", "{}")),
		reply("arguments in a string", `<tool_call>{"name":"paint","arguments":"{\"c\": \"red\"}"}</tool_call>`, paint()),
		reply("a raw newline", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s\":\"a\n\tb\x01\"}}</tool_call>", called("f", `{"s":"a\n\tb\u0001"}`)),
		reply("Python's notation", `<tool_call>{'name': 'f', 'arguments': {'a': [True, None,], 'b': 'it\'s "\d\x41\u00e9'}}`, called("f", `{"a": [true, null], "b": "it's \"\\dA\u00e9"}`)),
		reply("a brace too few", `<tool_call>{"name":"paint","arguments":{"c": "red"}</tool_call>`, paint()),
		reply("cut short", `<tool_call>{"name":"paint","arguments":{"c": "r`, broken("paint", `{"c": "r`)),
		reply("malformed arguments", `<tool_call>{"name":"f","arguments":{"a": 1 2}}</tool_call>`, broken("f", `{"a": 1 2}`)),
	}}
}

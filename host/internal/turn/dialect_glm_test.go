package turn

func glmFamily() family {
	const padded, tight = "<tool_call>paint\n<arg_key>c</arg_key>\n<arg_value>red</arg_value>\n</tool_call>",
		"<tool_call>paint<arg_key>c</arg_key><arg_value>red</arg_value></tool_call>"
	return family{"<tool_call>{function-name}\n<arg_key>{arg-key-1}</arg_key>", padded + "\n" + tight, []example{
		untouched("the tag in prose", "Write <tool_call> first.\nThen more."),
		reply("no parameters", "So.\n<tool_call>f</tool_call>", said("So."), called("f", "{}")),
		reply("types", `<tool_call>paint<arg_key>walls</arg_key><arg_value>["n"]</arg_value><arg_key>c</arg_key><arg_value> 1</arg_value></tool_call>`,
			called("paint", `{"walls": ["n"], "c": " 1"}`)),
		reply("the closing tag within a value", "<tool_call>paint<arg_key>c</arg_key><arg_value>a</arg_value>b</arg_value></tool_call>",
			called("paint", `{"c": "a</arg_value>b"}`)),
		reply("cut short", "<tool_call>paint<arg_key>coats</arg_key><arg_value>1", broken("paint", `{"coats": 1`)),
	}}
}

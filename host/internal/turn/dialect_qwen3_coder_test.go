package turn

func qwen3CoderFamily() family {
	call := func(parameters ...string) string {
		text := "<tool_call>\n<function=paint>\n"
		for i := 0; i < len(parameters); i += 2 {
			text += "<parameter=" + parameters[i] + ">\n" + parameters[i+1] + "\n</parameter>\n"
		}
		return text + "</function>\n</tool_call>"
	}
	return family{"<tool_call>\n<function=probe>", call("c", "red") + "\n" + call("c", "red"), []example{
		untouched("text", "<tool_call> or <function=\nf>"),
		reply("types by the schema", "So.\n\n"+call("c", "1", "coats", "2", "dry", "True", "walls", "['n', \"</parameter>\"]"),
			said("So."), called("paint", `{"c": "1", "coats": 2, "dry": true, "walls": ["n", "</parameter>"]}`)),
		reply("white space within a string", call("c", "\n a \"<b>\"\\\n"), called("paint", `{"c": "\n a \"<b>\"\\\n"}`)),
		reply("null only where it is allowed", call("c", "null", "note", "None"), called("paint", `{"c": "null", "note": null}`)),
		reply("a reference to a string", call("note", "7"), called("paint", `{"note": "7"}`)),
		reply("the wrong type, and no type", call("coats", "two", "x", "[1]", "y", "a"), called("paint", `{"coats": "two", "x": [1], "y": "a"}`)),
		reply("the closing tag within a value", call("c", "<ps>\n<parameter>a</parameter>\n</parameter>\n</ps>", "note", "None</parameter>"),
			called("paint", `{"c": "<ps>\n<parameter>a</parameter>\n</parameter>\n</ps>", "note": "None</parameter>"}`)),
		untouched("a function's tag in prose", "Write <function=paint> there."),
		reply("no parameters", call(), called("paint", "{}")),
		reply("tags left out", "<function=paint>\n<parameter=c>\nred\n<parameter=coats>\n2\n</function>\n</tool_call>", called("paint", `{"c": "red", "coats": 2}`)),
		reply("cut short", "<tool_call>\n<function=paint>\n<parameter=c>\nre", broken("paint", `{"c": "re`)),
	}}
}

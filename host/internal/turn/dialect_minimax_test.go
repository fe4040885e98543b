package turn

func miniMaxFamily() family {
	const invoke = "<invoke name=\"paint\">\n<parameter name=\"c\">red</parameter>\n</invoke>\n"
	return family{"<minimax:tool_call>\n<invoke", "<minimax:tool_call>\n" + invoke + invoke + "</minimax:tool_call>", []example{
		untouched("an empty section", "<minimax:tool_call>\n</minimax:tool_call>"),
		untouched("an invoke tag in prose", `Write <invoke name="paint"> there.`),
		reply("the closing tag within a value", `<invoke name="paint"><parameter name="c">a</parameter> b</parameter></invoke>`,
			called("paint", `{"c": "a</parameter> b"}`)),
		reply("other quotes", "So.<minimax:tool_call><invoke name=paint><parameter name='coats'>2</parameter></invoke></minimax:tool_call>Done.",
			said("So."), called("paint", `{"coats": 2}`), said("Done.")),
	}}
}

func miniMaxAppendThinkFamily() family {
	return family{examples: []example{reply("opened by the prompt", "a</think>b", said("<think>\na</think>b")).when(thinks)}}
}

package turn

func mistralFamily() family {
	return family{"[TOOL_CALLS]probe[ARGS]", `[TOOL_CALLS]paint[ARGS]{"c": "red"}[TOOL_CALLS]paint[CALL_ID]a1B2c3D4e[ARGS]{"c": "red"}`, []example{
		untouched("brackets", "[1] [TOOL_CALLS] none"),
		reply("a list", `[TOOL_CALLS] [{"name": "paint", "arguments": {"c": "red"}, "id": "123456789"}, `+red+"]", paint(), paint()),
		reply("no [ARGS]", `So.[TOOL_CALLS]paint{"c": "red"}`, said("So."), paint()),
	}}
}

func mistralReasoningFamily() family {
	return family{template: "[THINK]", examples: []example{reply("thinking", "[THINK]a[/THINK]b", thought("a"), said("b")).when(mayThink)}}
}

package turn

func deepSeekV3Family() family {
	const call = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>paint\n```json\n{\"c\": \"red\"}\n```<｜tool▁call▁end｜>"
	return family{"function<｜tool▁sep｜>probe", "<｜tool▁calls▁begin｜>" + call + "\n" + call + "<｜tool▁calls▁end｜>", []example{
		untouched("no arguments", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>paint\n"),
		reply("no section", "So."+call, said("So."), paint()),
	}}
}

func deepSeekV31Family() family {
	const call = `<｜tool▁call▁begin｜>paint<｜tool▁sep｜>{"c": "red"}<｜tool▁call▁end｜>`
	return family{"<｜tool▁call▁begin｜>probe<｜tool▁sep｜>", "<｜tool▁calls▁begin｜>" + call + call + "<｜tool▁calls▁end｜>", []example{
		reply("cut short", `So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a`, said("So."), broken("f", `{"a`)),
	}}
}

func deepSeekV32Family() family {
	const invoke = "<｜DSML｜invoke name=\"paint\">\n<｜DSML｜parameter name=\"c\" string=\"true\">red</｜DSML｜parameter>\n</｜DSML｜invoke>\n"
	return family{"<｜DSML｜function_calls>", "\n\n<｜DSML｜function_calls>\n" + invoke + invoke + "</｜DSML｜function_calls>", []example{
		reply("the model states the types", `<｜DSML｜function_calls><｜DSML｜invoke name="f"><｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>`+
			`<｜DSML｜parameter name="b" string="false">1</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜function_calls>`, called("f", `{"a": "1", "b": 1}`)),
	}}
}

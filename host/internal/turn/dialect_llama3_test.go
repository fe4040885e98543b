package turn

func llama3Family() family {
	return family{`{"name": "probe", "parameters": {"depth": 1}}<|eot_id|>`, []example{
		untouched("an answer in JSON", ` {"name": "Ada"} `),
		untouched("a list", `[1, 2]`),
		untouched("brackets", `[]`),
		untouched("prose first", "Try "+red),
		reply("Llama's", `<|python_tag|>{"type": "function", "name": "paint", "parameters": {"c":"red"}}; `+red+"\n", paint(), paint()),
		reply("an array", "["+red+", "+red+"]", paint(), paint()),
		reply("prose after", red+"\nDone.", paint(), said("Done.")),
	}}
}

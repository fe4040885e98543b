package turn

func llama3Family() family {
	const call = `{"name": "paint", "parameters": {"c": "red"}}`
	return family{`{"name": "probe", "parameters": {"depth": 1}}<|eot_id|>`, pythonTag + call + "; " + call, []example{
		untouched("an answer in JSON", ` {"name": "Ada"} `),
		untouched("a name that was not offered", `{"name": "Ada", "parameters": {}}`),
		untouched("a list", `[1, 2]`),
		untouched("brackets", `[]`),
		untouched("prose first", "Try "+red),
		reply("prose and the tag", "Let me."+pythonTag+call, said("Let me."), paint()),
		reply("Llama's", pythonTag+`{"type": "function", "name": "paint", "parameters": {"c": "red"}}; `+red+"\n", paint(), paint()),
		reply("an array", "["+red+", "+red+"]", paint(), paint()),
		reply("prose after", red+"\nDone.", paint(), said("Done.")),
	}}
}

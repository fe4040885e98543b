package turn

func pythonicFamily() family {
	return family{"\n\n[probe(depth=1)]", `[paint(c="red"), paint(c="red")]`, []example{
		untouched("a link", "[see(1)](a)"),
		untouched("prose first", `Try [paint(c="red")]`),
		reply("literals", `[paint(c = 'a, "b")', coats=-2, dry=False, walls=("n", {'k': None},), note="""x"y""",), f()]`,
			called("paint", `{"c": "a, \"b\")", "coats": -2, "dry": false, "walls": ["n", {"k": null}], "note": "x\"y"}`), called("f", "{}")),
		reply("as the templates write it", `So.<|python_start|>[paint(c=red, coats="2")]<|python_end|>`, said("So."), called("paint", `{"c": "red", "coats": 2}`)),
		reply("no keyword", `[paint("red")]`, broken("paint", "{"), said(`"red")]`)),
	}}
}

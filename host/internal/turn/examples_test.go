package turn

// family is what the tests know of a dialect. A row in [families] gives it the tests of
// its examples and its signature, the property test, the fuzz target and the benchmark.
type family struct {
	// template is a part of what its chat template makes of the probe, if it has a signature.
	template string
	examples []example
}

// example is a reply, and the blocks that it stands for. The tools are [offered].
type example struct {
	name     string
	thinking thinking
	text     string
	want     []Block
}

// families has a row for each dialect, under its first name.
func families() map[string]family {
	return map[string]family{
		"hermes":      hermesFamily(),
		"llama3_json": llama3Family(),
		"qwen3":       qwen3Family(),
		"deepseek_r1": deepSeekR1Family(),
	}
}

func offered() map[string]string {
	return map[string]string{"paint": `{"type":"object","properties":{"c":{"type":"string"},"coats":{"type":"integer"}}}`, "f": ""}
}

func reply(name, text string, want ...Block) example {
	return example{name: name, text: text, want: want}
}

// untouched is an example of a reply that is all content.
func untouched(name, text string) example { return reply(name, text, said(text)) }

func (e example) when(t thinking) example { e.thinking = t; return e }

func said(text string) Block    { return Block{Kind: Text, Text: text} }
func thought(text string) Block { return Block{Kind: Reasoning, Text: text} }
func called(name, arguments string) Block {
	return Block{Kind: CallStart, Call: Call{Name: name, Arguments: arguments}}
}

const (
	red    = `{"name": "paint", "arguments": {"c":"red"}}`
	tagged = "<tool_call>\n" + red + "\n</tool_call>"
)

func paint() Block { return called("paint", `{"c":"red"}`) }

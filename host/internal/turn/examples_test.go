package turn

import (
	"slices"
	"strings"
)

// family is what the tests know of a dialect. A row in [families] gives it the tests of
// its examples and its signature, the property test, the fuzz target and the benchmark.
type family struct {
	// template is a part of what its chat template makes of the probe, if it has a signature.
	template string
	// calls is the form in which the model calls [paint] twice, or once if it cannot.
	calls    string
	examples []example
}

// example is a reply, and the blocks that it stands for. The tools are [offered].
type example struct {
	name     string
	thinking thinking
	text     string
	want     []Block
}

// families has a row for each dialect, under its [key].
func families() map[string]family {
	return map[string]family{
		"hermes": hermesFamily(), "llama3_json": llama3Family(), "qwen3_coder": qwen3CoderFamily(), "glm45": glmFamily(),
		"deepseek_v3": deepSeekV3Family(), "deepseek_v31": deepSeekV31Family(), "deepseek_v32": deepSeekV32Family(),
		"kimi_k2": kimiFamily(), "minimax_m2": miniMaxFamily(), "mistral": mistralFamily(), "granite": graniteFamily(),
		"pythonic": pythonicFamily(), "openai": harmonyFamily(),

		"qwen3 reasoning": thinkFamily(), "deepseek_r1 reasoning": deepSeekR1Family(), "mistral reasoning": mistralReasoningFamily(),
		"granite reasoning": graniteReasoningFamily(), "minimax_m2_append_think reasoning": miniMaxAppendThinkFamily(),
	}
}

func key(d dialect) string {
	if d.readCalls == nil {
		return d.names[0] + " reasoning"
	}
	return d.names[0]
}

// familyOf returns a dialect's row, with its calls among the examples.
func familyOf(d dialect) family {
	f := families()[key(d)]
	if f.calls != "" {
		f.examples = append(f.examples, reply("its own form", f.calls, slices.Repeat([]Block{paint()}, strings.Count(f.calls, "red"))...))
	}
	return f
}

func offered() map[string]string {
	return map[string]string{"f": "", "paint": `{"type":"object","properties":{"c":{"type":"string"},"coats":{"type":"integer"},"dry":{"type":"boolean"},
		"walls":{"type":"array"},"note":{"anyOf":[{"$ref":"#/$defs/N"},{"type":"null"}]}},"$defs":{"N":{"type":"string"}}}`}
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

func broken(name, arguments string) Block {
	return Block{Kind: CallStart, Call: Call{Name: name, Arguments: arguments}, Broken: true}
}

const (
	red    = `{"name": "paint", "arguments": {"c": "red"}}`
	tagged = "<tool_call>\n" + red + "\n</tool_call>"
)

func paint() Block { return called("paint", `{"c": "red"}`) }

package reply

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	red    = `{"name": "paint", "arguments": {"c":"red"}}`
	tagged = "<tool_call>\n" + red + "\n</tool_call>"
)

type example struct {
	name     string
	thinking Thinking
	format   CallFormat
	text     string
	want     Part
}

func examples() []example {
	paint := Call{"paint", `{"c":"red"}`}
	one, two := []Call{paint}, []Call{paint, paint}
	content := func(name string, thinking Thinking, format CallFormat, text string) example {
		return example{name, thinking, format, text, Part{Content: text}}
	}
	return []example{
		content("no parser", DoesNotThink, NoCalls, " <think>a</think>"+tagged),
		content("no thinking", MayThink, NoCalls, "\n a <think>b</think>\n"),
		content("part of a tag", MayThink, NoCalls, " <thin"),
		{"thinking", MayThink, NoCalls, "\n<think>\na\n\nb\n</think>\n\n c\n", Part{Reasoning: "a\n\nb", Content: " c\n"}},
		{"empty thinking", MayThink, NoCalls, "<think>\n\n</think>\n\nc", Part{Content: "c"}},
		{"opened by the prompt", Thinks, NoCalls, "a</think>b</think>", Part{Reasoning: "a", Content: "b</think>"}},
		{"opened twice", Thinks, NoCalls, "<think>a</think>b", Part{Reasoning: "a", Content: "b"}},
		{"cut short", MayThink, NoCalls, "<think>a</thi", Part{Reasoning: "a</thi"}},
		{"a call within thinking", MayThink, Tagged, "<think>" + tagged + "</think>\n\n" + tagged, Part{Reasoning: tagged, Calls: one}},

		content("text", DoesNotThink, Tagged, " a < b <tool_c \n<tool"),
		content("broken JSON", DoesNotThink, Tagged, `a <tool_call>{"name": paint}</tool_call> `),
		content("no name", DoesNotThink, Tagged, `<tool_call>{"arguments": {}}</tool_call>`),
		content("arguments that are no object", DoesNotThink, Tagged, `<tool_call>{"name": "f", "arguments": [1]}</tool_call>`),
		content("unfinished", DoesNotThink, Tagged, `<tool_call> {"name": "pa`),
		{"two calls", DoesNotThink, Tagged, tagged + "\n" + tagged + "\n", Part{Calls: two}},
		{"text around", DoesNotThink, Tagged, "Well.\n\n" + tagged + "\nDone. ", Part{Content: "Well.\nDone. ", Calls: one}},
		{"no closing tags", DoesNotThink, Tagged, "<tool_call>" + red + "\n<tool_call>" + red + "</tool_c", Part{Calls: two}},
		{"a sound call after a broken one", DoesNotThink, Tagged, `<tool_call>{"a":{</tool_call>` + tagged, Part{Content: `<tool_call>{"a":{</tool_call>`, Calls: one}},
		{"tags within a string", DoesNotThink, Tagged, `<tool_call>{"arguments":{"s":"}\"</tool_call>\\"},"name":"f"}</tool_call>`, Part{Calls: []Call{{"f", `{"s":"}\"</tool_call>\\"}`}}}},
		{"no arguments", DoesNotThink, Tagged, `<tool_call>{"name":"f"}</tool_call>`, Part{Calls: []Call{{"f", "{}"}}}},
		{"arguments in a string", DoesNotThink, Tagged, `<tool_call>{"name":"paint","arguments":"{\"c\":\"red\"}"}</tool_call>`, Part{Calls: one}},

		content("an answer in JSON", DoesNotThink, Bare, ` {"name": "Ada"} `),
		content("a list", DoesNotThink, Bare, `[1, 2]`),
		content("brackets", DoesNotThink, Bare, `[]`),
		content("prose first", DoesNotThink, Bare, "Try "+red),
		{"Llama's", DoesNotThink, Bare, `<|python_tag|>{"type": "function", "name": "paint", "parameters": {"c":"red"}}; ` + red + "\n", Part{Calls: two}},
		{"an array", DoesNotThink, Bare, "[" + red + ", " + red + "]", Part{Calls: two}},
		{"prose after", DoesNotThink, Bare, red + "\nDone.", Part{Content: "Done.", Calls: one}},
	}
}

// parseInPieces cuts text into pieces of the sizes that next gives.
func parseInPieces(thinking Thinking, format CallFormat, text string, next func() int) (whole Part) {
	p := NewParser(thinking, format)
	for last := false; !last; {
		n := next()
		last = n > len(text)
		n = min(n, len(text))
		part := p.Parse(text[:n], last)
		whole = Part{whole.Reasoning + part.Reasoning, whole.Content + part.Content, append(whole.Calls, part.Calls...)}
		text = text[n:]
	}
	return whole
}

func TestRepliesParseAlikeHoweverTheyAreCut(t *testing.T) {
	t.Parallel()
	for _, c := range examples() {
		t.Run(c.name, func(t *testing.T) {
			for size := 1; size <= len(c.text)+1; size++ {
				require.Equal(t, c.want, parseInPieces(c.thinking, c.format, c.text, func() int { return size }), "in pieces of %d", size)
			}
		})
	}
}

func TestTextIsHeldNoLongerThanItMustBe(t *testing.T) {
	t.Parallel()
	p := NewParser(MayThink, Tagged)
	assert.Equal(t, Part{Reasoning: "a"}, p.Parse("<think>a\n</", false))
	assert.Equal(t, Part{Content: "b"}, p.Parse("think>b <t", false))
	assert.Equal(t, Part{Content: " <td>"}, p.Parse("d>", false))
}

func FuzzParser(f *testing.F) {
	for _, c := range examples() {
		f.Add(c.text, uint8(c.thinking), uint8(c.format), uint64(0))
	}
	f.Fuzz(func(t *testing.T, text string, thinkingByte, formatByte uint8, seed uint64) {
		thinking, format := Thinking(thinkingByte%3), CallFormat(formatByte%3)
		whole := NewParser(thinking, format).Parse(text, true)
		rng := rand.New(rand.NewPCG(seed, 0))
		require.Equal(t, whole, parseInPieces(thinking, format, text, func() int { return rng.IntN(6) }))

		for _, call := range whole.Calls {
			require.True(t, call.Name != "" && call.Arguments[0] == '{' && json.Valid([]byte(call.Arguments)))
		}
		if len(whole.Calls) == 0 && (thinking == DoesNotThink || thinking == MayThink && !strings.Contains(text, ThinkOpen)) {
			require.Equal(t, text, whole.Content, "text was lost")
		}
	})
}

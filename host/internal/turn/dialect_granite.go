package turn

import "github.com/belay-engine/belay/host"

// granite is the dialect of Granite 3: a JSON list of calls follows <|tool_call|>.
// Granite 3.1 also writes <tool_call>, or begins the reply with the list.
func granite() dialect {
	openers := []string{"<|tool_call|>", "<tool_call>"}
	return dialect{
		names: []string{"granite"}, signature: `<\|tool_call\|>( followed by a JSON list|\s*\[)`,
		tags: openers, openers: openers, readCalls: readJSONLists, untagged: argumentKeys, spellCalls: spellJSONList,
		form: func(f *former) host.Part {
			return sequence(optional(anyOf(markup(openers[0]), markup(openers[1])), gap()), f.jsonList())
		},
	}
}

// graniteReasoning is the dialect of Granite 3.2, which announces its reasoning and its
// answer in words, and of Granite 3.3, which has tags for both.
func graniteReasoning() dialect {
	const open, shortOpen = "Here is my thought process:", "Here's my thought process:"
	const answer, shortAnswer = "Here is my response:", "Here's my response:"
	return dialect{
		names: []string{"granite"}, signature: `Here is my thought process|<response></response>`,
		tags:          []string{"<think></think>", "<response></response>"},
		readReasoning: readGraniteThought, open: open, close: answer, padding: space,
		variants: []host.Span{
			{Open: open, Close: shortAnswer}, {Open: shortOpen, Close: answer}, {Open: shortOpen, Close: shortAnswer}, {Open: "<think>", Close: "</think>"},
		},
	}
}

func readGraniteThought(s *scanner) {
	var open string
	opens := func() bool {
		s.skip(space)
		open = s.accept(s.reasoning.open, "Here's my thought process:", "<think>")
		return open != ""
	}
	switch {
	case s.thinking == doesNotThink, !s.try(opens) && s.thinking != thinks:
	case open == "<think>":
		readThoughtUntil(s, space, "</think>")
		if s.accept("<response>") != "" {
			s.until(s.text, "</response>")
			s.accept("</response>")
		}
	default:
		readThoughtUntil(s, space, s.reasoning.close, "Here's my response:")
	}
}

package turn

import "github.com/belay-engine/belay/host"

const mistralCalls, mistralID, mistralArguments = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

// mistral is the dialect of Mistral's models. [TOOL_CALLS] precedes a JSON list of calls
// in the older ones, and in the newer each NAME[ARGS]{...}, some with a [CALL_ID].
func mistral() dialect {
	return dialect{
		names: []string{"mistral"}, signature: `\[TOOL_CALLS\]`, callID: nineCharacters,
		tags: []string{mistralCalls, mistralID, mistralArguments}, openers: []string{mistralCalls}, readCalls: readMistral, form: mistralForm,
	}
}

// mistralReasoning is the dialect of Magistral, and of the reasoning Ministrals.
func mistralReasoning() dialect {
	return dialect{
		names: []string{"mistral"}, signature: `\[THINK\]`, tags: []string{"[THINK][/THINK]"},
		readReasoning: readThought, open: "[THINK]", close: "[/THINK]", padding: "\n",
	}
}

func readMistral(s *scanner) {
	for s.until(s.text, mistralCalls) != "" {
		s.orText(func() bool {
			s.accept(mistralCalls)
			if s.skip(space); s.peek(mistralCalls) != "" {
				return false
			} else if s.peek("[", "{") != "" {
				return readJSONCalls(s, true)
			}
			name := s.word("[{")
			if s.accept(mistralID) != "" {
				s.word("[{")
			}
			s.accept(mistralArguments)
			return readArgumentsUntil(s, name)
		})
	}
}

// mistralForm leaves it to the model which generation's form it writes.
func mistralForm(f *former) host.Part {
	between := sequence(optional(markup(mistralID), host.Part{Regex: `[a-zA-Z0-9]{9}`}), markup(mistralArguments))
	return sequence(markup(mistralCalls), anyOf(sequence(optional(literal(" ")), f.jsonList()), f.calls(f.named(between, literal("")), markup(mistralCalls))))
}

package turn

import "github.com/belay-engine/belay/host"

const (
	deepSeekCallsBegin, deepSeekCallsEnd = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
	deepSeekCallBegin, deepSeekCallEnd   = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
	deepSeekSeparator                    = "<｜tool▁sep｜>"
)

// deepSeekV3 is the dialect of DeepSeek V3 and R1. Between its tags, a call is the word
// "function", a separator, the name, and the arguments in a Markdown code block.
func deepSeekV3() dialect {
	form := func(f *former) host.Part {
		return sequence(markup("function"+deepSeekSeparator), f.named(literal("\n```json\n"), markup("\n```"+deepSeekCallEnd)))
	}
	return deepSeekSection(readDeepSeekV3Call, form).dialect(dialect{
		names: []string{"deepseek_v3"}, signature: "function" + deepSeekSeparator,
		tags: []string{deepSeekSeparator, deepSeekCallEnd},
	})
}

func deepSeekSection(readCall func(*scanner) bool, form func(*former) host.Part) section {
	return section{begin: deepSeekCallsBegin, end: deepSeekCallsEnd, callBegin: deepSeekCallBegin, readCall: readCall, form: form}
}

func readDeepSeekV3Call(s *scanner) bool {
	if s.word(""); s.accept(deepSeekSeparator) == "" {
		return false
	}
	name := s.word("`{")
	s.skip(space)
	s.accept("```json", "```")
	return readArgumentsUntil(s, name, "```", deepSeekCallEnd)
}

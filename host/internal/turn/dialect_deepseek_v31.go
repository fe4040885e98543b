package turn

import "github.com/belay-engine/belay/host"

// deepSeekV31 is the dialect of DeepSeek V3.1. It has V3's tags, and between them the
// name, the separator and the arguments.
func deepSeekV31() dialect {
	read := func(s *scanner) bool {
		name := s.word("")
		return s.accept(deepSeekSeparator) != "" && readArgumentsUntil(s, name, deepSeekCallEnd)
	}
	form := func(f *former) host.Part { return f.named(markup(deepSeekSeparator), markup(deepSeekCallEnd)) }
	return deepSeekSection(read, form).dialect(dialect{
		names: []string{"deepseek_v31"}, signature: "probe" + deepSeekSeparator,
		tags: []string{deepSeekSeparator, deepSeekCallEnd},
	})
}

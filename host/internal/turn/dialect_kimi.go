package turn

import (
	"fmt"
	"strings"

	"github.com/belay-engine/belay/host"
)

const (
	kimiCallsBegin, kimiCallsEnd = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
	kimiCallBegin, kimiCallEnd   = "<|tool_call_begin|>", "<|tool_call_end|>"
	kimiArguments                = "<|tool_call_argument_begin|>"
)

// kimiK2 is the dialect of Kimi K2. Between its tags, a call is an id of the form
// functions.NAME:NUMBER, and the arguments. The model imitates the ids of past calls,
// so those must have that form too.
func kimiK2() dialect {
	return section{begin: kimiCallsBegin, end: kimiCallsEnd, callBegin: kimiCallBegin, readCall: readKimiCall, form: kimiCall}.dialect(dialect{
		names: []string{"kimi_k2"}, signature: `<\|tool_calls_section_begin\|>`, tags: []string{kimiArguments, kimiCallEnd},
		callID: func(name string, n int) string { return fmt.Sprintf("functions.%s:%d", name, n) },
	})
}

func readKimiCall(s *scanner) bool {
	s.skip(space)
	name := strings.TrimPrefix(s.word(""), "functions.")
	if i := strings.LastIndexByte(name, ':'); i >= 0 {
		name = name[:i]
	}
	s.skip(space)
	return s.accept(kimiArguments) != "" && readArgumentsUntil(s, name, kimiCallEnd)
}

func kimiCall(f *former) host.Part {
	return sequence(literal("functions."), f.named(sequence(host.Part{Regex: `:[0-9]{1,6}`}, markup(kimiArguments)), markup(kimiCallEnd)))
}

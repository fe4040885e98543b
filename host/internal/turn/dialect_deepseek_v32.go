package turn

import "github.com/belay-engine/belay/host"

const (
	dsml                         = "｜DSML｜"
	dsmlCallsBegin, dsmlCallsEnd = "<" + dsml + "function_calls>", "</" + dsml + "function_calls>"
)

// deepSeekV32 is the dialect of DeepSeek V3.2. It has MiniMax's elements under a prefix,
// and each parameter says whether it is a string.
func deepSeekV32() dialect {
	return section{
		begin: dsmlCallsBegin, end: dsmlCallsEnd, callBegin: "<" + dsml + "invoke name=",
		readCall: func(s *scanner) bool { return readInvoke(s, dsml) },
		form:     func(f *former) host.Part { return invoke(f, dsml) },
	}.dialect(dialect{names: []string{"deepseek_v32"}, signature: dsmlCallsBegin})
}

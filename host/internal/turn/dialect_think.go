package turn

// qwen3 is the dialect of models that may begin a reply with reasoning in <think> tags.
func qwen3() dialect {
	return dialect{names: []string{"qwen3"}, readReasoning: readThought, open: "<think>", close: "</think>"}
}

// deepSeekR1 is like qwen3, but the model may leave out the opening tag.
func deepSeekR1() dialect {
	d := qwen3()
	d.names, d.thinksUnasked = []string{"deepseek_r1"}, true
	return d
}

// readThought reads reasoning between the dialect's tags. It drops the newlines next
// to them: chat templates write their own when the reply comes back as history.
func readThought(s *scanner) {
	if s.thinking == doesNotThink {
		return
	}
	d := s.reasoning
	opened := s.try(func() bool { s.skip(space); return s.accept(d.open) != "" })
	if !opened && s.thinking != thinks {
		return
	}
	s.skip("\n")
	newlines := trimmer{set: "\n"}
	s.until(func(text string) { s.reason(newlines.pass(text)) }, d.close)
	s.accept(d.close)
	s.skip("\n")
}

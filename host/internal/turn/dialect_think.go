package turn

import "slices"

// think is the dialect of models that may begin a reply with reasoning in <think>
// tags. What vLLM's parsers of these names assume of a model, the prompt shows.
func think() dialect {
	return dialect{
		names: []string{"qwen3", "deepseek_v3", "glm45", "glm47", "kimi_k2", "minimax_m2"}, signature: `</?think>`,
		tags: []string{"<think></think>"}, readReasoning: readThought, open: "<think>", close: "</think>", padding: "\n",
	}
}

// deepSeekR1 is like think, but the model may leave out the opening tag.
func deepSeekR1() dialect {
	d := think()
	d.names, d.signature, d.thinksUnasked = []string{"deepseek_r1"}, "", true
	return d
}

// readThought reads reasoning between the dialect's tags.
func readThought(s *scanner) {
	opens := func() bool { s.skip(space); return s.accept(s.reasoning.open) != "" }
	if s.objectAnswers && s.peek("{") != "" {
		return
	}
	if s.thinking != doesNotThink && (s.try(opens) || s.thinking == thinks) {
		readThoughtUntil(s, s.reasoning.padding, s.reasoning.close)
	}
}

// readThoughtUntil reads reasoning and the tag that closes it. It drops the padding
// next to the tags: chat templates write their own when the reply comes back as history.
//
// A call within the reasoning is only a thought, unless the model ends its reply
// without closing the reasoning. The text from there on waits until that is known.
func readThoughtUntil(s *scanner, padding string, closers ...string) {
	s.skip(padding)
	trimmed := trimmer{set: padding}
	reason := func(text string) { s.reason(trimmed.pass(text)) }
	if tag := s.until(reason, slices.Concat(closers, s.calls.openers)...); slices.Contains(s.calls.openers, tag) {
		closed := false
		s.try(func() bool { closed = s.until(func(string) {}, closers...) != ""; return false })
		if !closed && !s.cutShort {
			return
		}
		s.until(reason, closers...)
	}
	s.accept(closers...)
	s.skip(padding)
}

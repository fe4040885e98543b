package turn

import (
	"slices"
	"strings"

	"github.com/belay-engine/belay/host"
)

const (
	harmonyStart, harmonyChannel, harmonyMessage = "<|start|>", "<|channel|>", "<|message|>"
	harmonyEnd, harmonyCall, harmonyReturn       = "<|end|>", "<|call|>", "<|return|>"
	harmonyConstrain, harmonyFunction            = "<|constrain|>", "to=functions."
)

// harmony is the dialect of gpt-oss. A reply is a series of messages, each with a header
// that names its channel and any recipient. The analysis channel is reasoning, a message
// to a function is a call, and the rest is content.
func harmony() dialect {
	return dialect{
		names: []string{"openai", "openai_gptoss"}, signature: harmonyFunction + "probe",
		tags:      []string{harmonyStart, harmonyChannel, harmonyMessage, harmonyEnd, harmonyConstrain, harmonyCall},
		readCalls: readHarmony, readReasoning: readHarmony, adapt: adaptToHarmony, form: harmonyForm,
		open: harmonyChannel + "analysis" + harmonyMessage, close: harmonyEnd + harmonyStart + Assistant,
		answerHeader: harmonyChannel + "final" + harmonyMessage,
	}
}

func readHarmony(s *scanner) {
	ends := []string{harmonyEnd, harmonyCall, harmonyReturn, harmonyStart, harmonyChannel}
	// Without a header, the reply goes on with a message that the prompt has begun.
	for within := s.thinking == thinks; s.has(1); within = false {
		var header string
		s.orText(func() (ok bool) { header, ok = readHarmonyHeader(s); return ok })
		_, recipient, _ := strings.Cut(header, harmonyFunction)
		recipient, _, _ = strings.Cut(strings.ReplaceAll(recipient, "<", " "), " ")
		sink := s.text
		if recipient != "" && s.calls.readCalls != nil {
			s.skip(space)
			readArguments(s, recipient)
			s.skip(space)
		} else if strings.Contains(header, harmonyChannel+"analysis") || header == "" && within {
			sink = s.reason
		}
		if tag := s.until(sink, ends...); tag != harmonyStart && tag != harmonyChannel {
			s.accept(tag)
		}
	}
}

// readHarmonyHeader reads up to a message's text. The prompt has begun the first header.
func readHarmonyHeader(s *scanner) (string, bool) {
	var header strings.Builder
	begin := s.accept(harmonyStart, harmonyChannel, " to=")
	if begin == "" {
		return "", false
	}
	header.WriteString(begin)
	tag := s.until(func(text string) { header.WriteString(text) }, harmonyMessage, harmonyStart)
	if tag == harmonyStart {
		return "", false
	}
	s.accept(tag)
	// The limit on tokens may fall within a header, which is no content.
	return header.String(), tag != "" || s.cutShort
}

// harmonyForm is one call, since a call ends the model's turn. A word to the user may precede it.
func harmonyForm(f *former) host.Part {
	commentary := markup(harmonyChannel + "commentary")
	preamble := optional(commentary, markup(harmonyMessage), host.Part{Without: []string{"<|"}}, markup(harmonyEnd+harmonyStart+Assistant))
	kind := anyOf(literal(" json"), markup(" "+harmonyConstrain+"json"), markup(harmonyConstrain+"json"))
	message, recipient := sequence(optional(kind), markup(harmonyMessage)), literal(" "+harmonyFunction)
	return sequence(preamble, anyOf(
		sequence(commentary, recipient, f.named(message, literal(""))),
		sequence(recipient, f.named(sequence(commentary, message), literal(""))),
	))
}

// adaptToHarmony fits a conversation to gpt-oss's template. That prints one call of a
// message, takes each result for the latest call's, refuses a call that has both
// reasoning and content, and fails on a tool without a description.
func adaptToHarmony(c Conversation) Conversation {
	var messages []Message
	for rest := c.Messages; len(rest) > 0; {
		m, results := rest[0], map[string][]Message{}
		if rest = rest[1:]; len(m.Calls) == 0 {
			messages = append(messages, m)
			continue
		}
		known := make(map[string]bool, len(m.Calls))
		for _, call := range m.Calls {
			known[call.ID] = true
		}
		for ; len(rest) > 0 && rest[0].Role == ToolResult && known[rest[0].CallID]; rest = rest[1:] {
			results[rest[0].CallID] = append(results[rest[0].CallID], rest[0])
		}
		reasoning := strings.TrimSpace(m.Reasoning + "\n" + m.Text())
		for _, call := range m.Calls {
			messages = append(messages, Message{Role: m.Role, Reasoning: reasoning, Calls: []Call{call}})
			if answers := results[call.ID]; len(answers) > 0 {
				messages, results[call.ID] = append(messages, answers[0]), answers[1:]
			}
			reasoning = ""
		}
		for _, call := range m.Calls {
			messages, results[call.ID] = append(messages, results[call.ID]...), nil
		}
	}
	c.Messages, c.Tools = messages, slices.Clone(c.Tools)
	for i, t := range c.Tools {
		if t.Description == "" {
			c.Tools[i].Definition, c.Tools[i].Description = "", t.Name
		}
	}
	return c
}

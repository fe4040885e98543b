package turn

import (
	"slices"

	"github.com/belay-engine/belay/host"
)

// thinking says whether a reply begins with reasoning.
type thinking int

const (
	// doesNotThink means that the prompt has closed the reasoning, or the model has none.
	doesNotThink thinking = iota
	// mayThink means that the reply has reasoning only if it opens it.
	mayThink
	// thinks means that the reply begins within the reasoning.
	thinks
)

// syntax says how to read the replies to one request.
type syntax struct {
	// Either dialect is zero if the replies have nothing of its kind.
	calls, reasoning dialect
	thinking         thinking
	// tools holds the JSON schema of each offered tool's parameters, or "", by its name.
	tools map[string]string
	// enforced marks the tools whose arguments a constraint holds to their schema.
	enforced map[string]bool
	// objectAnswers means that a reply which begins with a brace has no reasoning.
	objectAnswers bool
	// types holds the types of the parameters of the tools that have been called.
	types map[string]map[string]types
}

func (s *syntax) offers(tool string) bool { _, ok := s.tools[tool]; return ok }

// markup returns the tags that the dialects must see.
func (s *syntax) markup() []string { return slices.Concat(s.calls.tags, s.reasoning.tags) }

// thoughts returns the tags that may stand round a reply's reasoning.
func (s *syntax) thoughts() []host.Span {
	if s.thinking == doesNotThink {
		return nil
	}
	spans := append([]host.Span{{Open: s.reasoning.open, Close: s.reasoning.close}}, s.reasoning.variants...)
	if s.thinking == thinks {
		for i := range spans {
			spans[i].Open = ""
		}
	}
	return spans
}

// besideContent returns the spans of a reply that are reasoning or calls.
func (s *syntax) besideContent() (spans []host.Span) {
	switch d := s.reasoning; {
	case s.thinking == doesNotThink:
	case d.answerHeader != "":
		spans = append(spans, host.Span{Close: d.answerHeader})
	case s.thinking == thinks:
		spans = append(spans, host.Span{Close: d.close})
	default:
		spans = append(spans, host.Span{Open: d.open, Close: d.close, Leading: true})
	}
	for _, opener := range s.calls.openers {
		spans = append(spans, host.Span{Open: opener, Close: s.calls.closer})
	}
	return spans
}

// scanned reports whether any dialect reads the replies.
func (s *syntax) scanned() bool { return s.reasoning.readReasoning != nil || s.calls.readCalls != nil }

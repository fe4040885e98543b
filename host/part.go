package host

import (
	"encoding/json"

	"github.com/belay-engine/belay/host/internal/grammar"
)

// Part is a piece of a [Constraint] that mixes literals, free text and JSON, as a
// tool call does. At most one field is set besides Optional and Repeated. With
// none, it is the empty text. This is one or more calls with a text and a number:
//
//	Part{Repeated: true, Sequence: []Part{
//		{Tag: "<tool_call>"}, {Text: "<function=search>"},
//		{Text: "<parameter=query>"}, {Until: "</parameter>"},
//		{Optional: true, Sequence: []Part{
//			{Text: "<parameter=limit>"}, {JSONSchema: integer}, {Text: "</parameter>"},
//		}},
//		{Text: "</function>"}, {Tag: "</tool_call>"},
//	}}
//
// Alternatives may overlap, and a token may span several parts. Text that is free
// until a trigger begins a call is a Without of the trigger, and then an optional,
// repeated Sequence of a call and the same Without.
type Part struct {
	// Text is a literal, which is never written as a special token.
	Text string
	// Tag is the special token with this spelling. If the model has none, it is a
	// literal. The output shows a special token only with [Params.KeepSpecialTokens]
	// or [Params.KeepTags].
	Tag string
	// Regex is in Go's syntax.
	Regex string
	// Grammar is as in a [Constraint].
	Grammar string
	// JSONSchema is a JSON value, with no whitespace around it. Its references
	// point into this schema alone.
	JSONSchema json.RawMessage
	// Until is any text up to and including the first occurrence of this delimiter,
	// which is written as a Tag is.
	Until string
	// Without is any text, even the empty one, that holds none of these.
	Without []string
	// Sequence is all of these parts in order, and AnyOf one of these.
	Sequence, AnyOf []Part

	// Optional lets the part be absent, and Repeated lets it come more than once.
	Optional, Repeated bool
}

// partsSize returns about how many bytes the parts take to write.
func partsSize(parts []Part) (n int) {
	for _, p := range parts {
		n += 1 + len(p.Text) + len(p.Tag) + len(p.Regex) + len(p.Grammar) + len(p.JSONSchema) + len(p.Until) + partsSize(p.Sequence) + partsSize(p.AnyOf)
		for _, text := range p.Without {
			n += len(text)
		}
	}
	return n
}

// grammarParts returns the parts with their tags looked up in the vocabulary.
func (m *textModel) grammarParts(parts []Part) []grammar.Part {
	converted := make([]grammar.Part, len(parts))
	for i, p := range parts {
		c := grammar.Part{
			Text: p.Text, Regex: p.Regex, EBNF: p.Grammar, JSONSchema: p.JSONSchema, Until: p.Until, Without: p.Without,
			Sequence: m.grammarParts(p.Sequence), AnyOf: m.grammarParts(p.AnyOf), Optional: p.Optional, Repeated: p.Repeated,
		}
		// A part with two kinds keeps both, so that compiling refuses it.
		if p.Tag != "" && len(c.Sequence) == 0 {
			c.Sequence = []grammar.Part{m.tag(p.Tag)}
		} else if p.Tag != "" {
			c.Text = p.Tag
		}
		if end := m.tag(p.Until); end.Token != nil && len(c.Sequence) == 0 {
			c.Until, c.Sequence = "", []grammar.Part{{Without: []string{p.Until}}, end}
		}
		converted[i] = c
	}
	return converted
}

func (m *textModel) tag(spelling string) grammar.Part {
	if id, ok := m.tokenizer.TokenID(spelling); ok && spelling != "" && m.isControl(id) {
		return grammar.Part{Token: &id}
	}
	return grammar.Part{Text: spelling}
}

// Package reply splits a chat model's text into reasoning, content and tool
// calls. The result is the same however the text is cut into pieces, and takes
// time in proportion to its length.
package reply

import "strings"

const space = " \t\r\n"

// Part is what a piece of text adds to a reply.
type Part struct {
	Reasoning, Content string
	// Calls holds whole calls only. Text that sets out to be one and fails is content.
	Calls []Call
}

// Call is a call of a tool.
type Call struct {
	Name string
	// Arguments is a JSON object, as the model wrote it.
	Arguments string
}

// Parser reads one reply.
type Parser struct {
	reasoning reasoningParser
	calls     callParser
	plain     bool
}

// NewParser returns a parser for a reply that is about to begin.
func NewParser(thinking Thinking, format CallFormat) *Parser {
	return &Parser{
		reasoning: newReasoningParser(thinking),
		calls:     newCallParser(format),
		plain:     thinking == DoesNotThink && format == NoCalls,
	}
}

// Plain reports whether the parser takes all text for content.
func (p *Parser) Plain() bool { return p.plain }

// Parse takes the next piece of text. It holds back what it cannot yet place,
// unless the piece is the last.
func (p *Parser) Parse(text string, last bool) Part {
	var part Part
	part.Reasoning, text = p.reasoning.parse(text, last)
	part.Content, part.Calls = p.calls.parse(text, last)
	return part
}

// finder looks for a tag in text that comes in pieces.
type finder struct {
	tag  string
	held string // the end of the text so far, which may begin the tag
}

// cut is [strings.Cut] for the next piece.
func (f *finder) cut(text string, last bool) (before, after string, found bool) {
	before, after, found = strings.Cut(f.held+text, f.tag)
	f.held = ""
	if found || last {
		return before, after, found
	}
	for n := min(len(f.tag)-1, len(before)); n > 0; n-- {
		if strings.HasSuffix(before, f.tag[:n]) {
			f.held = f.tag[:n]
			return before[:len(before)-n], "", false
		}
	}
	return before, "", false
}

// trimmer holds back the characters of a set until other text follows them.
type trimmer struct {
	set  string
	held []byte
}

func (t *trimmer) pass(text string) string {
	body := strings.TrimRight(text, t.set)
	tail := text[len(body):]
	if body != "" {
		body = t.release() + body
	}
	t.held = append(t.held, tail...)
	return body
}

func (t *trimmer) release() string {
	held := string(t.held)
	t.held = t.held[:0]
	return held
}

package reply

import "strings"

// The tags around a model's reasoning.
const (
	ThinkOpen  = "<think>"
	ThinkClose = "</think>"
)

// Thinking says whether a reply begins with reasoning.
type Thinking int

// The ways in which a reply can begin.
const (
	// DoesNotThink makes all text content, tags included.
	DoesNotThink Thinking = iota
	// MayThink takes reasoning only from a reply that begins with [ThinkOpen].
	MayThink
	// Thinks takes everything before [ThinkClose] for reasoning.
	Thinks
)

type reasoningState int

const (
	opening reasoningState = iota
	thinking
	answering
)

// reasoningParser drops the newlines next to the tags: chat templates write
// their own when the reply comes back as history.
type reasoningParser struct {
	state   reasoningState
	certain bool
	// While opening, lead is the white space so far and begun what follows it.
	lead  []byte
	begun string
	// afterTag is set until something other than a newline follows a tag.
	afterTag bool
	end      finder
	newlines trimmer
}

func newReasoningParser(t Thinking) reasoningParser {
	p := reasoningParser{certain: t == Thinks, end: finder{tag: ThinkClose}, newlines: trimmer{set: "\n"}}
	if t == DoesNotThink {
		p.state = answering
	}
	return p
}

func (p *reasoningParser) parse(text string, last bool) (reasoning, answer string) {
	if p.state == opening {
		text = p.open(text, last)
	}
	if p.state == thinking {
		before, after, closed := p.end.cut(p.skipNewlines(text), last)
		reasoning, text = p.newlines.pass(before), after
		if closed {
			p.state, p.afterTag = answering, true
		}
	}
	return reasoning, p.skipNewlines(text)
}

// open returns nothing until it knows whether the reply begins with the tag.
func (p *reasoningParser) open(text string, last bool) string {
	if p.begun == "" {
		rest := strings.TrimLeft(text, space)
		p.lead, text = append(p.lead, text[:len(text)-len(rest)]...), rest
	}
	p.begun += text
	if rest, tagged := strings.CutPrefix(p.begun, ThinkOpen); tagged {
		p.state, p.afterTag = thinking, true
		return rest
	}
	if !last && strings.HasPrefix(ThinkOpen, p.begun) {
		return ""
	}
	p.state = answering
	if p.certain {
		p.state, p.afterTag = thinking, true
	}
	return string(p.lead) + p.begun
}

func (p *reasoningParser) skipNewlines(text string) string {
	if p.afterTag {
		text = strings.TrimLeft(text, "\n")
		p.afterTag = text == ""
	}
	return text
}

package matcher

import (
	"slices"
	"strings"
)

// Bound limits the tokens of a stretch with which a text may begin, such as reasoning.
// The zero value limits nothing.
type Bound struct {
	// Spans lists the pairs of tags that may stand round the stretch.
	Spans []Span
	// Tokens counts those that may follow the opening tag before the closing one is forced.
	Tokens int

	// within says that the stretch has opened. tail is the end of the text so far, in
	// which a tag may have begun.
	within bool
	tail   string
}

// Span is a pair of tags. Open is "" if the text begins within the stretch.
type Span struct{ Open, Close string }

// opened reports whether the stretch has begun. There must be a span.
func (b Bound) opened() bool { return b.within || b.Spans[0].Open == "" }

// next returns the bound after a token's text. Only the spans that fit the text remain.
func (b Bound) next(token []byte) Bound {
	text := b.tail + string(token)
	if !b.opened() {
		b.tail = strings.TrimLeft(text, " \t\r\n")
		b.Spans = slices.DeleteFunc(slices.Clone(b.Spans), func(s Span) bool {
			return !strings.HasPrefix(b.tail, s.Open) && !strings.HasPrefix(s.Open, b.tail)
		})
		b.within = len(b.Spans) > 0 && strings.HasPrefix(b.tail, b.Spans[0].Open)
		return b
	}
	longest := 0
	for _, s := range b.Spans {
		if longest = max(longest, len(s.Close)); strings.Contains(text, s.Close) {
			return Bound{}
		}
	}
	b.Tokens, b.tail = b.Tokens-1, text[max(0, len(text)-longest):]
	return b
}

// narrow leaves in a mask only the longest token that goes on with the closing tag, once
// that is due. The model may have begun the tag itself.
func (b Bound) narrow(mask []uint32, cfg *Config) {
	if len(b.Spans) == 0 || b.Tokens > 0 || !b.opened() {
		return
	}
	tag := b.Spans[0].Close
	begun := len(tag)
	for !strings.HasSuffix(b.tail, tag[:begun]) {
		begun--
	}
	best, size := int32(0), 0
	for token := range int32(cfg.VocabSize) {
		if text := cfg.TokenBytes(token); len(text) > size && mask[token/32]>>(token%32)&1 == 1 && strings.HasPrefix(tag[begun:], string(text)) {
			best, size = token, len(text)
		}
	}
	if size > 0 {
		clear(mask)
		mask[best/32] = 1 << (best % 32)
	}
}

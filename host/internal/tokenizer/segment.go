package tokenizer

import (
	"cmp"
	"slices"
	"sort"
	"strings"
	"unicode/utf8"
)

// Span is the byte range text[Start:End].
type Span struct {
	Start, End int
}

// segment is a stretch of valid UTF-8 on its way through the encoder.
type segment struct {
	text    string
	literal []Span // in order, within text
	first   bool   // it begins the input
}

// newSegment wraps a whole input, with U+FFFD for each invalid byte.
func newSegment(text string, literal []Span) segment {
	s := segment{text: text, literal: mergeSpans(literal, len(text)), first: true}
	if utf8.ValidString(text) {
		return s
	}
	e := editor{source: s}
	for i, r := range text {
		if r == utf8.RuneError && !strings.HasPrefix(text[i:], replacementChar) {
			e.replace(i, i+1, replacementChar)
		}
	}
	return e.result()
}

// mergeSpans returns the union of spans within [0, size), in order.
func mergeSpans(spans []Span, size int) []Span {
	var merged []Span
	byStart := func(a, b Span) int { return cmp.Compare(a.Start, b.Start) }
	for _, span := range slices.SortedFunc(slices.Values(spans), byStart) {
		span = Span{max(span.Start, 0), min(span.End, size)}
		switch last := len(merged) - 1; {
		case span.Start >= span.End:
		case last >= 0 && span.Start <= merged[last].End:
			merged[last].End = max(merged[last].End, span.End)
		default:
			merged = append(merged, span)
		}
	}
	return merged
}

// literalIn returns the literal spans that overlap text[start:end].
func (s segment) literalIn(start, end int) []Span {
	spans := s.literal[sort.Search(len(s.literal), func(i int) bool { return s.literal[i].End > start }):]
	return spans[:sort.Search(len(spans), func(i int) bool { return spans[i].Start >= end })]
}

func (s segment) touchesLiteral(start, end int) bool {
	return len(s.literalIn(start, end)) > 0
}

func (s segment) slice(start, end int) segment {
	part := segment{text: s.text[start:end], first: s.first && start == 0}
	for _, span := range s.literalIn(start, end) {
		part.literal = append(part.literal, Span{max(span.Start, start) - start, min(span.End, end) - start})
	}
	return part
}

// editor rewrites a segment from left to right, and moves its literal spans with the text.
type editor struct {
	source segment
	edited bool
	out    strings.Builder
	copied int   // source.text[:copied] has been dealt with
	edges  []int // new offsets of the spans' starts and ends, alternating
}

// replace puts text in place of source.text[start:end]. A span that covered any of the old bytes
// covers all of the new ones.
func (e *editor) replace(start, end int, text string) {
	if !e.edited {
		e.edited = true
		e.out.Grow(len(e.source.text) + len(text))
	}
	e.copyTo(start)
	for edge, ok := e.nextEdge(); ok && edge < end; edge, ok = e.nextEdge() {
		isEnd := len(e.edges) % 2
		e.edges = append(e.edges, e.out.Len()+isEnd*len(text))
	}
	e.out.WriteString(text)
	e.copied = end
}

func (e *editor) copyTo(end int) {
	for edge, ok := e.nextEdge(); ok && edge <= end; edge, ok = e.nextEdge() {
		e.edges = append(e.edges, e.out.Len()+edge-e.copied)
	}
	e.out.WriteString(e.source.text[e.copied:end])
}

// nextEdge returns the old offset of the first span edge that has not been moved.
func (e *editor) nextEdge() (int, bool) {
	n := len(e.edges)
	switch {
	case n == 2*len(e.source.literal):
		return 0, false
	case n%2 == 0:
		return e.source.literal[n/2].Start, true
	default:
		return e.source.literal[n/2].End, true
	}
}

func (e *editor) result() segment {
	if !e.edited {
		return e.source
	}
	e.copyTo(len(e.source.text))
	s := segment{text: e.out.String(), first: e.source.first}
	for edges := range slices.Chunk(e.edges, 2) {
		s.literal = append(s.literal, Span{edges[0], edges[1]})
	}
	return s
}

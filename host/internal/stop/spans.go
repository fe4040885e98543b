package stop

import "strings"

const space = " \t\r\n"

// Span is a stretch of text in which no stop is looked for. It takes in its two tags, and the
// white space after them.
type Span struct {
	// Open is "" if the stream begins within the span, and Close if it lasts to the end.
	Open, Close string
	// Leading means that only white space may precede Open.
	Leading bool
}

// sorter tells the text within spans from the rest.
type sorter struct {
	spans  []Span
	within *Span
	// closed is set from the end of a span until text follows, and begun by any text.
	closed, begun bool
	// held is the end of the stream, which may be the beginning of a tag.
	held string
}

func newSorter(spans []Span) sorter {
	s := sorter{spans: spans}
	for i := range spans {
		if spans[i].Open == "" {
			s.within, s.begun = &spans[i], true
		}
	}
	return s
}

// sort passes text to take, in stretches that are either all within spans or all outside.
func (s *sorter) sort(text string, take func(text string, exempt bool)) {
	if len(s.spans) == 0 {
		take(text, false)
		return
	}
	text, s.held = s.held+text, ""
	start, exempt := 0, false
	for at := 0; at < len(text); {
		n, within := s.next(text[at:])
		if n == 0 {
			text, s.held = text[:at], text[at:]
			break
		}
		if within != exempt && at > start {
			take(text[start:at], exempt)
			start = at
		}
		at, exempt = at+n, within
	}
	if len(text) > start {
		take(text[start:], exempt)
	}
}

// next returns the length of the tag or byte with which text begins, or 0 if more text must decide.
func (s *sorter) next(text string) (n int, exempt bool) {
	if s.within != nil {
		switch tag := s.within.Close; {
		case tag != "" && strings.HasPrefix(text, tag):
			s.within, s.closed = nil, true
			return len(tag), true
		case strings.HasPrefix(tag, text):
			return 0, true
		}
		return 1, true
	}
	if strings.IndexByte(space, text[0]) >= 0 {
		return 1, s.closed
	}
	for i, span := range s.spans {
		switch {
		case span.Open == "" || span.Leading && s.begun:
		case strings.HasPrefix(text, span.Open):
			s.within, s.begun = &s.spans[i], true
			return len(span.Open), true
		case strings.HasPrefix(span.Open, text):
			return 0, false
		}
	}
	s.closed, s.begun = false, true
	return 1, false
}

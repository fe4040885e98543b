package turn

import (
	"iter"
	"slices"
	"strings"
)

const space = " \t\r\n"

// scanner lets a dialect read a reply from its start to its end, as if it were all
// there. The dialect runs as a coroutine, which pauses whenever a method needs text
// that the model has yet to write. It thus cannot tell where one token ends and the
// next begins, and gives the same events for any split.
//
// Every method takes time in proportion to the text that it consumes. All text that
// a dialect leaves unread is content.
type scanner struct {
	*syntax
	writer

	// buffer[at:] is the unread text. What comes before it is kept only while pins,
	// the number of running attempts, is above zero.
	buffer   []byte
	at, pins int
	ended    bool
	// cutShort is set with ended, if it was not the model that ended the reply.
	cutShort bool

	pause  func(struct{}) bool
	resume func() (struct{}, bool)
	// stop frees the coroutine of a reply that is abandoned before its end.
	stop func()
}

func newScanner(syntax *syntax) *scanner {
	s := &scanner{syntax: syntax, writer: newWriter(syntax.calls.readCalls != nil)}
	s.resume, s.stop = iter.Pull(func(pause func(struct{}) bool) {
		s.pause = pause
		if s.reasoning.readReasoning != nil {
			s.reasoning.readReasoning(s)
		}
		if s.calls.readCalls != nil {
			s.calls.readCalls(s)
		}
		s.until(s.text)
		s.finish()
	})
	return s
}

// feed takes the next piece of the reply, and returns the events that it settles.
func (s *scanner) feed(text string, last bool) []Event {
	if s.pins == 0 {
		s.buffer, s.at = s.buffer[s.at:], 0
	}
	s.buffer, s.ended = append(s.buffer, text...), last
	s.resume()
	return s.take()
}

// has waits until n bytes are unread, and reports false if the reply ends first.
func (s *scanner) has(n int) bool {
	for len(s.buffer)-s.at < n {
		if s.ended || !s.pause(struct{}{}) {
			s.ended = true
			return false
		}
	}
	return true
}

// match returns how many bytes of tag come next.
func (s *scanner) match(tag string) (n int) {
	for n < len(tag) && s.has(n+1) && s.buffer[s.at+n] == tag[n] {
		n++
	}
	return n
}

// peek returns the first of the tags that comes next, or "".
func (s *scanner) peek(tags ...string) string {
	for _, tag := range tags {
		if s.match(tag) == len(tag) {
			return tag
		}
	}
	return ""
}

// accept is like peek, but consumes the tag.
func (s *scanner) accept(tags ...string) string {
	tag := s.peek(tags...)
	s.at += len(tag)
	return tag
}

// endsWithin consumes the rest of the reply if that is a beginning of tag, or nothing.
func (s *scanner) endsWithin(tag string) bool {
	n := s.match(tag)
	if s.has(n + 1) {
		return false
	}
	s.at += n
	return true
}

// while consumes bytes for as long as they are wanted, and passes them to sink as
// they come. It asks about each byte once, and about the first that it leaves.
func (s *scanner) while(sink func(string), wanted func(byte) bool) {
	for s.has(1) {
		start := s.at
		for s.at < len(s.buffer) && wanted(s.buffer[s.at]) {
			s.at++
		}
		if sink(string(s.buffer[start:s.at])); s.at < len(s.buffer) {
			return
		}
	}
}

// skip consumes the bytes of a set.
func (s *scanner) skip(set string) {
	s.while(func(string) {}, func(c byte) bool { return isIn(set, c) })
}

// until passes text to sink up to the nearest of the tags, which it returns and
// leaves unread. It returns "" at the end of the reply.
func (s *scanner) until(sink func(string), tags ...string) string {
	var begins [256]bool
	for _, tag := range tags {
		begins[tag[0]] = true
	}
	for {
		s.while(sink, func(c byte) bool { return !begins[c] })
		if tag := s.peek(tags...); tag != "" || !s.has(1) {
			return tag
		}
		s.at++
		sink(string(s.buffer[s.at-1 : s.at]))
	}
}

// span consumes bytes for as long as they are wanted, and returns them.
func (s *scanner) span(wanted func(byte) bool) string {
	var text strings.Builder
	s.while(func(more string) { text.WriteString(more) }, wanted)
	return text.String()
}

// word reads a name, which ends with its line, at a "<", or at a byte of a set.
func (s *scanner) word(ends string) string {
	return strings.Trim(s.span(func(c byte) bool { return c != '<' && c != '\n' && !isIn(ends, c) }), space)
}

// closes consumes a tag, or what the reply has of it before it ends.
func (s *scanner) closes(tag string) bool { return s.accept(tag) != "" || s.endsWithin(tag) }

// leadsTo reports whether one of the tags follows any white space, or the reply ends
// before it can. It consumes nothing.
func (s *scanner) leadsTo(tags ...string) (found bool) {
	s.try(func() bool { s.skip(space); found = slices.ContainsFunc(tags, s.closes); return false })
	return found
}

// try runs read, and puts back what it has consumed if it reports false. read must
// then have written nothing. To stay linear, no byte may be put back more than a few times.
func (s *scanner) try(read func() bool) bool {
	start := s.at
	s.pins++
	ok := read()
	if s.pins--; !ok {
		s.at = start
	}
	return ok
}

// orText runs read, and makes content of what it has consumed if it reports false,
// so that text which only sets out to be a call is not lost. read must then have
// written nothing.
func (s *scanner) orText(read func() bool) bool {
	start := s.at
	s.pins++
	ok := read()
	if s.pins--; !ok {
		s.text(string(s.buffer[start:s.at]))
	}
	return ok
}

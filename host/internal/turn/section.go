package turn

import "github.com/belay-engine/belay/host"

// section is the part of a reply that holds calls. It may stand anywhere in the
// content, any number of times.
type section struct {
	begin, end string
	// single means that the model writes a section for each call.
	single bool
	// callBegin, if set, begins each call. Models at times leave out begin before it.
	callBegin string
	// readCall reads one call, after any callBegin. It reports false if it has
	// written nothing.
	readCall func(*scanner) bool
	// form is that of one call, after any callBegin.
	form func(*former) host.Part
}

// dialect returns d, with the reader, the form and the tags of the section.
func (c section) dialect(d dialect) dialect {
	d.readCalls, d.openers, d.closer = c.read, []string{c.begin}, c.end
	if c.callBegin != "" {
		d.openers = append(d.openers, c.callBegin)
	}
	d.form = c.calls
	d.tags = append(d.tags, c.begin, c.end, c.callBegin)
	return d
}

func (c section) read(s *scanner) {
	call := func() bool { return s.accept(c.callBegin) == c.callBegin && c.readCall(s) }
	for s.until(s.text, s.calls.openers...) != "" {
		if !s.orText(func() bool { s.accept(c.begin); s.skip(space); return call() }) {
			continue
		}
		for more := true; more; {
			s.skip(space)
			more = !s.closes(c.end) && s.orText(call)
		}
	}
}

// calls returns the form of a section.
func (c section) calls(f *former) host.Part {
	call := sequence(markup(c.callBegin), c.form(f))
	within := func(p host.Part) host.Part { return sequence(markup(c.begin), newline(), p, newline(), markup(c.end)) }
	if c.single {
		return f.calls(within(call), newline())
	}
	return within(f.calls(call, newline()))
}

func newline() host.Part { return optional(literal("\n")) }

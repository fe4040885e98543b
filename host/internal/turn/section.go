package turn

// section is the part of a reply that holds calls. It may stand anywhere in the
// content, any number of times.
type section struct {
	begin, end string
	// callBegin, if set, begins each call. Models at times leave out begin before it.
	callBegin string
	// readCall reads one call, after any callBegin. It reports false if it has
	// written nothing.
	readCall func(*scanner) bool
}

// dialect returns d, with the reader and the openers of the section.
func (c section) dialect(d dialect) dialect {
	d.readCalls, d.openers, d.closer = c.read, []string{c.begin}, c.end
	if c.callBegin != "" {
		d.openers = append(d.openers, c.callBegin)
	}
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

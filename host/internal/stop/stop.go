// Package stop finds stop strings in text that arrives in pieces.
package stop

import "unicode/utf8"

// Set is a list of stop strings, ready for matching. It is immutable, so any number of streams can
// share it.
type Set struct {
	stops   []pattern
	include bool
	spans   []Span
}

// NewSet returns the Set of stops. If include is set, the output keeps the stop string. Stops that
// are empty or not valid UTF-8 never match, and none matches within the spans.
func NewSet(stops []string, include bool, spans ...Span) *Set {
	s := &Set{include: include}
	for _, text := range stops {
		if text != "" && utf8.ValidString(text) {
			s.stops = append(s.stops, newPattern(text))
		}
	}
	if len(s.stops) > 0 {
		s.spans = spans
	}
	return s
}

// Bytes returns the memory that the set takes.
func (s *Set) Bytes() (n int) {
	for _, stop := range s.stops {
		n += 64 + len(stop.text) + 4*len(stop.border)
	}
	return n
}

// Matcher watches one stream of whole characters. The stop that is completed first wins, and of
// those that end together the longest, so the result does not depend on how the text is cut into
// pieces. Each byte costs amortized constant time per stop. It is not safe for concurrent use.
type Matcher struct {
	set *Set
	// progress holds, for each stop, the length of its longest proper prefix that ends the stream.
	progress []int32
	held     []byte
	matched  string
	sorter   sorter
}

// NewMatcher returns a Matcher for a stream that is about to begin.
func (s *Set) NewMatcher() *Matcher {
	return &Matcher{set: s, progress: make([]int32, len(s.stops)), sorter: newSorter(s.spans)}
}

// Add takes the next piece and returns the text that is now certain to be output. It holds back
// only an ending that could begin a stop, and with include nothing. After a match, all further
// text is dropped and every call reports that match.
func (m *Matcher) Add(text string) (emit string, matched string, stopped bool) {
	emit = m.take(text, true)
	return emit, m.matched, m.matched != ""
}

// Pass is Add for a piece in which no match may end. A stop that begins in it and ends in a later
// Add still matches.
func (m *Matcher) Pass(text string) string { return m.take(text, false) }

// Flush ends the stream and returns the text that was held back.
func (m *Matcher) Flush() string {
	emit := m.restart()
	if m.matched == "" {
		emit += m.sorter.held
	}
	m.sorter.held = ""
	return emit
}

func (m *Matcher) take(text string, mayEnd bool) (emit string) {
	m.sorter.sort(text, func(text string, exempt bool) {
		switch {
		case m.matched != "":
		case exempt:
			emit += m.restart() + text
		default:
			emit += m.search(text, mayEnd)
		}
	})
	return emit
}

func (m *Matcher) search(text string, mayEnd bool) (emit string) {
	for i := range len(text) {
		matched := m.advance(text[i])
		if matched == "" || !mayEnd {
			continue
		}
		emit, m.held, m.matched = string(m.held)+text[:i+1], nil, matched
		if !m.set.include {
			emit = emit[:len(emit)-len(matched)]
		}
		return emit
	}
	return m.release(text)
}

// restart gives up every partial match, and returns its text.
func (m *Matcher) restart() string {
	emit := string(m.held)
	m.held = nil
	clear(m.progress)
	return emit
}

// advance returns the longest stop that ends with b, or "".
func (m *Matcher) advance(b byte) (longest string) {
	for i := range m.set.stops {
		stop := &m.set.stops[i]
		n := stop.extend(m.progress[i], b)
		if int(n) == len(stop.text) {
			if n = stop.border[n]; len(stop.text) > len(longest) {
				longest = stop.text
			}
		}
		m.progress[i] = n
	}
	return longest
}

// release queues text and returns all but the longest partial match. That begins as a stop does,
// so the cut is between two characters.
func (m *Matcher) release(text string) string {
	keep := 0
	if !m.set.include {
		for _, n := range m.progress {
			keep = max(keep, int(n))
		}
	}
	if keep == 0 && len(m.held) == 0 {
		return text
	}
	m.held = append(m.held, text...)
	cut := len(m.held) - keep
	emit := string(m.held[:cut])
	m.held = m.held[cut:]
	return emit
}

// pattern is a Knuth-Morris-Pratt automaton for one stop.
type pattern struct {
	text   string
	border []int32 // border[n] is the length of the longest proper prefix of text[:n] that also ends it
}

func newPattern(text string) pattern {
	p := pattern{text: text, border: make([]int32, len(text)+1)}
	for n := 1; n < len(text); n++ {
		p.border[n+1] = p.extend(p.border[n], text[n])
	}
	return p
}

// extend returns the length of the longest prefix that ends text[:n] followed by b.
func (p *pattern) extend(n int32, b byte) int32 {
	for n > 0 && p.text[n] != b {
		n = p.border[n]
	}
	if p.text[n] == b {
		n++
	}
	return n
}

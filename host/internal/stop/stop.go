// Package stop finds stop strings in text that arrives in pieces.
package stop

import "unicode/utf8"

// Matcher watches one stream of whole characters. The stop that is completed first wins, and of
// those that end together the longest, so the result does not depend on how the text is cut into
// pieces. Each byte costs amortized constant time per stop. It is not safe for concurrent use.
type Matcher struct {
	stops   []pattern
	include bool
	held    []byte
	matched string
}

// NewMatcher returns a Matcher for stops. If include is set, the output keeps the stop string.
// Stops that are empty or not valid UTF-8 never match.
func NewMatcher(stops []string, include bool) *Matcher {
	m := &Matcher{include: include}
	for _, text := range stops {
		if text != "" && utf8.ValidString(text) {
			m.stops = append(m.stops, newPattern(text))
		}
	}
	return m
}

// Add takes the next piece and returns the text that is now certain to be output. It holds back
// only an ending that could begin a stop, and with include nothing. After a match, all further
// text is dropped and every call reports that match.
func (m *Matcher) Add(text string) (emit string, matched string, stopped bool) {
	if m.matched != "" {
		return "", m.matched, true
	}
	for i := range len(text) {
		if m.matched = m.advance(text[i]); m.matched == "" {
			continue
		}
		emit, m.held = string(m.held)+text[:i+1], nil
		if !m.include {
			emit = emit[:len(emit)-len(m.matched)]
		}
		return emit, m.matched, true
	}
	return m.release(text), "", false
}

// Pass is Add for a piece in which no match may end. A stop that begins in it and ends in a later
// Add still matches.
func (m *Matcher) Pass(text string) string {
	if m.matched != "" {
		return ""
	}
	for i := range len(text) {
		m.advance(text[i])
	}
	return m.release(text)
}

// Flush ends the stream and returns the text that was held back.
func (m *Matcher) Flush() string {
	emit := string(m.held)
	m.held = nil
	for i := range m.stops {
		m.stops[i].progress = 0
	}
	return emit
}

// advance returns the longest stop that ends with b, or "".
func (m *Matcher) advance(b byte) (longest string) {
	for i := range m.stops {
		if stop := &m.stops[i]; stop.advance(b) && len(stop.text) > len(longest) {
			longest = stop.text
		}
	}
	return longest
}

// release queues text and returns all but the longest partial match. That begins as a stop does,
// so the cut is between two characters.
func (m *Matcher) release(text string) string {
	keep := 0
	if !m.include {
		for _, stop := range m.stops {
			keep = max(keep, stop.progress)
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
	text     string
	border   []int // border[n] is the length of the longest proper prefix of text[:n] that also ends it
	progress int   // the length of the longest proper prefix of text that ends the stream
}

func newPattern(text string) pattern {
	p := pattern{text: text, border: make([]int, len(text)+1)}
	for n := 1; n < len(text); n++ {
		p.border[n+1] = p.extend(p.border[n], text[n])
	}
	return p
}

// extend returns the length of the longest prefix that ends text[:n] followed by b.
func (p *pattern) extend(n int, b byte) int {
	for n > 0 && p.text[n] != b {
		n = p.border[n]
	}
	if p.text[n] == b {
		n++
	}
	return n
}

// advance reports whether b completes the stop.
func (p *pattern) advance(b byte) bool {
	if p.progress = p.extend(p.progress, b); p.progress < len(p.text) {
		return false
	}
	p.progress = p.border[p.progress]
	return true
}

// Package literal follows a request's text through a chat template, so that only
// the template can write special tokens.
//
// A template may trim, split, quote or join a message, so offsets do not survive
// it. Marks do. In the request's text, each character with which a special token
// can begin, such as "<", is replaced with a mark: a code point that Unicode has
// not assigned. However the template then cuts and joins that text, a spelling
// that is whole in its output begins with a character of its own. One character
// stays one character, so lengths and slices are unchanged.
//
// That leaves spellings that the template begins and the request completes, as in
// "<" ~ key ~ ">". [Marker.Splice] marks those where the pieces are joined.
package literal

import (
	"iter"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/internal/tokenizer"
)

const (
	// The mark of a character is firstMark more than it. Marks fill planes 8 to
	// 11, so in UTF-8 they, and nothing else, begin with markByte.
	firstMark = 0x80000
	markByte  = 0xf2
	// escape comes before a character that is too high to have a mark, or is one.
	escape = 0xbffff
)

// Guard knows a tokenizer's special tokens. A nil Guard marks nothing.
type Guard struct {
	spellings map[string]bool
	// lengths lists the spellings' lengths by their first byte, longest first.
	lengths [256][]int
	// openers holds the punctuation with which spellings begin. A spelling that
	// begins with anything else is marked only where it is whole.
	openers string
	// asciiOpeners repeats those that are ASCII, for speed in a text that is full of them.
	asciiOpeners [256]bool
	// A spelling such as "<|im_end|>" has a name between punctuation. The leaders
	// stand between an opener and a name, and the closers after a name.
	leaders, closers string
	names            map[string]bool
	longestName      int
}

// NewGuard returns a guard against the given spellings.
func NewGuard(spellings []string) *Guard {
	g := &Guard{spellings: map[string]bool{}, names: map[string]bool{}}
	for _, s := range spellings {
		if s == "" {
			continue
		}
		g.spellings[s] = true
		if lengths := &g.lengths[s[0]]; !slices.Contains(*lengths, len(s)) {
			*lengths = append(*lengths, len(s))
			slices.SortFunc(*lengths, func(a, b int) int { return b - a })
		}
		// JSON must still escape quotes and backslashes, so they cannot be marked everywhere.
		if first, size := utf8.DecodeRuneInString(s); isPunctuation(first) && first != '"' && first != '\\' {
			name := strings.TrimLeftFunc(s, isPunctuation)
			g.openers = union(g.openers, s[:size])
			g.asciiOpeners[s[0]] = size == 1
			g.leaders = union(g.leaders, s[size:len(s)-len(name)])
			g.closers = union(g.closers, name[len(strings.TrimRightFunc(name, isPunctuation)):])
			g.longestName = max(g.longestName, len(s))
		}
	}
	for s := range g.spellings {
		g.names[g.nameAt(strings.TrimLeftFunc(s, isPunctuation))] = true
	}
	// Templates build tokens from roles on purpose, as in "<|" ~ role ~ "|>".
	for _, role := range []string{"", "system", "developer", "user", "assistant", "tool", "function", "observation", "ipython"} {
		delete(g.names, role)
	}
	return g
}

func isPunctuation(char rune) bool {
	return !unicode.IsLetter(char) && !unicode.IsNumber(char) && !unicode.IsSpace(char)
}

func union(set, chars string) string {
	for _, char := range chars {
		if !strings.ContainsRune(set, char) {
			set += string(char)
		}
	}
	return set
}

// nameAt returns the name that text would give to a spelling, if it came after
// an opener. It ignores case, which a template may change.
func (g *Guard) nameAt(text string) string {
	text = text[:min(len(text), g.longestName)]
	text = strings.TrimLeftFunc(text, func(char rune) bool {
		return strings.ContainsRune(g.leaders, char) && !strings.ContainsRune(g.openers, char)
	})
	if end := strings.IndexAny(text, g.closers); end >= 0 {
		text = text[:end]
	}
	return strings.ToLower(text)
}

// spellingAt returns the length of the longest spelling that begins text, or 0.
func (g *Guard) spellingAt(text string) int {
	for _, n := range g.lengths[text[0]] {
		if n <= len(text) && g.spellings[text[:n]] {
			return n
		}
	}
	return 0
}

// Marker marks the texts of one request. A nil Marker changes nothing.
type Marker struct {
	guard *Guard
	// named holds the names of special tokens with which the request's texts begin.
	named map[string]bool
}

// NewMarker returns a marker for one request.
func (g *Guard) NewMarker() *Marker {
	if g == nil {
		return nil
	}
	return &Marker{guard: g, named: map[string]bool{}}
}

// Mark returns one of the request's strings, which must be valid UTF-8, as the
// template is to see it.
func (m *Marker) Mark(text string) string {
	if m == nil {
		return text
	}
	if name := m.guard.nameAt(strings.TrimSpace(text)); m.guard.names[name] {
		m.named[name] = true
	}
	return m.Marked(text)
}

// Marked returns text, which has no marks yet, as it would be in the request.
func (m *Marker) Marked(text string) string {
	if m == nil {
		return text
	}
	g, count := m.guard, 0
	for at := range len(text) {
		if g.needsMark(text, at) {
			count++
		}
	}
	if count == 0 {
		return text
	}
	var marked strings.Builder
	marked.Grow(len(text) + 3*count)
	done := 0
	for at := range len(text) {
		if g.needsMark(text, at) {
			char, size := utf8.DecodeRuneInString(text[at:])
			if done < at {
				marked.WriteString(text[done:at])
			}
			writeMark(&marked, char)
			done = at + size
		}
	}
	marked.WriteString(text[done:])
	return marked.String()
}

// needsMark reports whether a character that needs a mark begins at text[at].
func (g *Guard) needsMark(text string, at int) bool {
	b := text[at]
	return g.asciiOpeners[b] || (b == markByte || g.lengths[b] != nil) && g.beginsWithOther(text[at:])
}

func (g *Guard) beginsWithOther(text string) bool {
	char, _ := utf8.DecodeRuneInString(text)
	return text[0] == markByte || strings.ContainsRune(g.openers, char) || g.spellingAt(text) > 0
}

func writeMark(out *strings.Builder, char rune) {
	if firstMark+char < escape {
		out.WriteRune(firstMark + char)
	} else {
		out.WriteRune(escape)
		out.WriteRune(char)
	}
}

// readMark returns the character that begins text, seen through any mark, and
// the number of bytes that stand for it.
func readMark(text string) (char rune, size int) {
	if len(text) >= 4 && text[0] == markByte && text[1] == 0x80 { // A short way for the usual marks.
		return rune(text[2]&0x3f)<<6 | rune(text[3]&0x3f), 4
	}
	switch char, size = utf8.DecodeRuneInString(text); {
	case char == escape && size < len(text):
		char, escaped := utf8.DecodeRuneInString(text[size:])
		return char, size + escaped
	case char >= firstMark && char < escape:
		return char - firstMark, size
	}
	return char, size
}

// Plain returns text without its marks.
func (m *Marker) Plain(text string) string {
	if m == nil || strings.IndexByte(text, markByte) < 0 {
		return text
	}
	var plain strings.Builder
	plain.Grow(plainSize(text))
	writePlain(&plain, text)
	return plain.String()
}

// plainSize is the size of text without its marks, if they are all of ASCII.
func plainSize(text string) int {
	return max(len(text)-3*strings.Count(text, string([]byte{markByte})), 0)
}

func writePlain(out *strings.Builder, text string) {
	for text != "" {
		if text[0] == markByte {
			char, size := readMark(text)
			out.WriteRune(char)
			text = text[size:]
			continue
		}
		end := strings.IndexByte(text, markByte)
		if end < 0 {
			end = len(text)
		}
		out.WriteString(text[:end])
		text = text[end:]
	}
}

// Characters yields each character of text, and the marked form that it has there.
func (m *Marker) Characters(text string) iter.Seq2[rune, string] {
	read := readMark
	if m == nil {
		read = utf8.DecodeRuneInString
	}
	return func(yield func(rune, string) bool) {
		for rest := text; rest != ""; {
			char, size := read(rest)
			if !yield(char, rest[:size]) {
				return
			}
			rest = rest[size:]
		}
	}
}

// Within returns part in the form in which to look for it in text, so that a
// template can split a message at the spelling of a special token.
func (m *Marker) Within(text, part string) string {
	plain := m.Plain(part)
	if marked := m.Marked(plain); marked == plain || strings.Contains(text, marked) {
		return marked
	}
	return plain
}

// Opens reports whether text ends as a spelling can begin, before its name.
func (m *Marker) Opens(text string) bool {
	last, _ := utf8.DecodeLastRuneInString(text)
	return m != nil && (strings.ContainsRune(m.guard.openers, last) || strings.ContainsRune(m.guard.leaders, last))
}

// Splice returns a piece that the template is about to put after another. If the
// piece begins with the name of a special token, and so does one of the request's
// strings, its first character is marked.
func (m *Marker) Splice(piece string) string {
	if m == nil || len(m.named) == 0 || !m.named[m.guard.nameAt(piece)] {
		return piece
	}
	var marked strings.Builder
	char, size := utf8.DecodeRuneInString(piece)
	writeMark(&marked, char)
	marked.WriteString(piece[size:])
	return marked.String()
}

// Unmark removes the marks from a template's output. It also returns the spans
// that no special token may overlap: all but the spellings that the template wrote.
func (m *Marker) Unmark(text string) (string, []tokenizer.Span) {
	if m == nil {
		return text, nil
	}
	var plain strings.Builder
	plain.Grow(plainSize(text))
	var spans []tokenizer.Span
	done := 0
	addSpan := func(end int) {
		start := plain.Len()
		writePlain(&plain, text[done:end])
		spans = append(spans, tokenizer.Span{Start: start, End: plain.Len()})
	}
	for at := 0; at < len(text); {
		if text[at] == markByte {
			_, size := readMark(text[at:])
			at += size
		} else if n := m.guard.spellingAt(text[at:]); n == 0 {
			at++
		} else {
			addSpan(at)
			plain.WriteString(text[at : at+n])
			at += n
			done = at
		}
	}
	addSpan(len(text))
	return plain.String(), spans
}

// Package literal follows the special-token spellings in untrusted text through
// a chat template, so that the tokenizer can be told to treat those, and only
// those, as ordinary text.
//
// A template may trim, quote or repeat a message, so offsets do not survive it.
// A mark placed within each spelling does: a random word that no input contains,
// and that no escaping or change of case alters.
package literal

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/belay-engine/belay/host/internal/tokenizer"
)

var jsonString = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// Guard knows a tokenizer's special tokens. A nil Guard marks nothing.
type Guard struct {
	spellings map[string]struct{}
	// lengths lists the spellings' lengths by their first byte.
	lengths [256][]int
}

// NewGuard returns a guard against the given spellings.
func NewGuard(spellings []string) *Guard {
	g := &Guard{spellings: map[string]struct{}{}}
	seen := map[[2]int]bool{}
	for _, s := range spellings {
		if s == "" {
			continue
		}
		g.spellings[s] = struct{}{}
		if key := [2]int{int(s[0]), len(s)}; !seen[key] {
			seen[key] = true
			g.lengths[s[0]] = append(g.lengths[s[0]], len(s))
		}
	}
	return g
}

func (g *Guard) startsWithSpelling(text string) bool {
	for _, n := range g.lengths[text[0]] {
		if _, ok := g.spellings[text[:min(n, len(text))]]; ok {
			return true
		}
	}
	return false
}

// Marker marks the texts of one conversation.
type Marker struct {
	guard *Guard
	mark  string // empty until it is needed
}

// NewMarker returns a marker with a mark of its own.
func (g *Guard) NewMarker() *Marker { return &Marker{guard: g} }

// Mark returns text with a mark after the first character of each spelling. A
// text without any comes back as it is.
func (m *Marker) Mark(text string) string {
	if m.guard == nil {
		return text
	}
	var marked strings.Builder
	done := 0
	for i := range text {
		if !m.guard.startsWithSpelling(text[i:]) {
			continue
		}
		if m.mark == "" {
			// The ends occur nowhere else in it, so it cannot overlap itself.
			m.mark = fmt.Sprintf("9%022o8", rand.Uint64())
		}
		_, size := utf8.DecodeRuneInString(text[i:])
		marked.WriteString(text[done : i+size])
		marked.WriteString(m.mark)
		done = i + size
	}
	if done == 0 {
		return text
	}
	return marked.String() + text[done:]
}

// MarkJSON marks every string in a JSON text, however it is escaped.
func (m *Marker) MarkJSON(data []byte) []byte {
	return jsonString.ReplaceAllFunc(data, func(quoted []byte) []byte {
		var text string
		if json.Unmarshal(quoted, &text) != nil {
			return quoted
		}
		if marked := m.Mark(text); marked != text {
			quoted, _ = json.Marshal(marked) // Any string can be.
		}
		return quoted
	})
}

// Unmark removes the marks from rendered text, and returns the byte before each
// as a span that no special token may overlap.
func (m *Marker) Unmark(text string) (string, []tokenizer.Span) {
	if m.mark == "" {
		return text, nil
	}
	var plain strings.Builder
	var spans []tokenizer.Span
	for {
		before, after, found := strings.Cut(text, m.mark)
		plain.WriteString(before)
		if !found {
			return plain.String(), spans
		}
		if end := plain.Len(); end > 0 {
			spans = append(spans, tokenizer.Span{Start: end - 1, End: end})
		}
		text = after
	}
}

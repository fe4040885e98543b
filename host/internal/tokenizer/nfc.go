package tokenizer

import (
	"slices"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// normalizeNFC composes each combining sequence that is not already in NFC.
//
// It takes only the Unicode tables from x/text, whose own NFC is "stream-safe": it inserts U+034F
// after 30 combining marks, which Hugging Face does not.
func normalizeNFC(text string, e *editor) {
	var c composer
	for start := 0; ; {
		start += norm.NFC.QuickSpanString(text[start:])
		if start == len(text) {
			return
		}
		end := start + norm.NFC.PropertiesString(text[start:]).Size()
		for end < len(text) {
			p := norm.NFC.PropertiesString(text[end:])
			if p.BoundaryBefore() {
				break
			}
			end += p.Size()
		}
		if composed := c.compose(text[start:end]); composed != text[start:end] {
			e.replace(start, end, composed)
		}
		start = end
	}
}

// classedRune packs a rune's combining class, its position and the rune, so that a plain sort is
// a stable sort by class.
type classedRune uint64

const (
	runeBits   = 21
	classShift = 56
)

func (c classedRune) rune() rune { return rune(c & (1<<runeBits - 1)) }
func (c classedRune) class() int { return int(c >> classShift) }

// composer follows Unicode Standard Annex 15. Its fields are buffers that it reuses.
type composer struct {
	decomposed []classedRune
	composed   []rune
	pair, nfc  []byte
}

func (c *composer) compose(text string) string {
	out := c.composed[:0]
	starter, lastClass := -1, 0
	for _, next := range c.nfd(text) {
		unblocked := starter >= 0 && (starter == len(out)-1 || lastClass < next.class())
		if unblocked {
			if r, ok := c.combine(out[starter], next.rune()); ok {
				out[starter] = r
				continue
			}
		}
		if lastClass = next.class(); lastClass == 0 {
			starter = len(out)
		}
		out = append(out, next.rune())
	}
	c.composed = out
	return string(out)
}

// nfd returns text in NFD, except that Hangul syllables stay whole. It is valid until the next call.
func (c *composer) nfd(text string) []classedRune {
	c.decomposed = c.decomposed[:0]
	c.decompose(text)
	c.reorder()
	return c.decomposed
}

func (c *composer) decompose(text string) {
	for i, r := range text {
		p := norm.NFD.PropertiesString(text[i:])
		if parts := p.Decomposition(); parts != nil {
			c.decompose(string(parts))
			continue
		}
		position := classedRune(len(c.decomposed))
		c.decomposed = append(c.decomposed, classedRune(p.CCC())<<classShift|position<<runeBits|classedRune(r))
	}
}

// reorder sorts each run of combining marks by class.
func (c *composer) reorder() {
	start := 0
	for i, r := range c.decomposed {
		if r.class() == 0 {
			slices.Sort(c.decomposed[start:i])
			start = i + 1
		}
	}
	slices.Sort(c.decomposed[start:])
}

// combine returns the primary composite of two runes, if there is one.
func (c *composer) combine(a, b rune) (rune, bool) {
	c.pair = utf8.AppendRune(utf8.AppendRune(c.pair[:0], a), b)
	c.nfc = norm.NFC.Append(c.nfc[:0], c.pair...)
	r, size := utf8.DecodeRune(c.nfc)
	return r, size == len(c.nfc)
}

package grammar

import (
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// partialChar is a character of which some bytes have been read.
type partialChar struct {
	bits rune // known so far, in their final place
	form charForm
	left uint8 // continuation bytes or hex digits to come
}

type charForm uint8

const (
	noChar charForm = iota
	// settled is UTF-8 whose remaining bytes make no difference: the items have already moved.
	settled
	twoBytes
	threeBytes
	fourBytes
	escape       // after a backslash
	hex          // after \u
	lowBackslash // after a high surrogate, before the backslash of the low one
	lowU
	lowHex
)

const lastControl = 0x1F

func (f frame) withChar(c partialChar, items []item) *frame {
	f.char = c
	return f.with(items)
}

func (m machine) textEnds(it item) bool {
	return it.need == 0 && m.Shapes[it.shape].Text.Accepts(it.pos)
}

// take returns the item after the first character from lo to hi that it can be completed with.
func (m machine) take(it item, lo, hi rune) (item, bool) {
	if lo > hi {
		return item{}, false
	}
	text := m.Shapes[it.shape].Text
	for _, e := range text.Edges(it.pos, lo, hi) {
		if next := it.counted(e.To); text.CanEnd(next.pos, next.need, next.room) {
			return next, true
		}
	}
	return item{}, false
}

func (m machine) takes(it item, lo, hi rune) bool {
	_, ok := m.take(it, lo, hi)
	return ok
}

func (m machine) advance(items []item, r rune) []item {
	var moved []item
	for _, it := range items {
		if next, ok := m.take(it, r, r); ok {
			moved = append(moved, next)
		}
	}
	return moved
}

func (m machine) stepChar(f *frame, r rune) *frame {
	return f.withChar(partialChar{}, m.advance(f.items, r))
}

func endsBare(b byte) bool { return b == ',' || b == ']' || b == '}' || isSpace(b) }

func (m machine) stepBare(f *frame, b byte) *frame {
	if !endsBare(b) {
		return m.stepChar(f, rune(b))
	}
	next := m.finish(f, m.textEnds, endedBefore)
	if next == nil || next.kind == endedBefore {
		return next
	}
	return m.step(next, b)
}

func (m machine) stepUTF8(f *frame, b byte) *frame {
	c := f.char
	switch {
	case c.form != noChar:
		if utf8.RuneStart(b) {
			return nil
		}
		c.left--
		if c.form == settled {
			return f.withChar(settledChar(c.left), f.items)
		}
		c.bits |= rune(b&0x3F) << (6 * c.left)
	case b < utf8.RuneSelf:
		return m.stepChar(f, rune(b))
	case b < 0xC2 || b > 0xF4:
		return nil
	case b < 0xE0:
		c = partialChar{rune(b&0x1F) << 6, twoBytes, 1}
	case b < 0xF0:
		c = partialChar{rune(b&0x0F) << 12, threeBytes, 2}
	default:
		c = partialChar{rune(b&0x07) << 18, fourBytes, 3}
	}
	// The floor rules out overlong forms. No automaton has surrogates or values past U+10FFFF.
	floor := [...]rune{twoBytes: 0x80, threeBytes: 0x800, fourBytes: 0x10000}[c.form]
	lo, hi := max(c.bits, floor), c.bits|(1<<(6*c.left)-1)
	items := filter(f.items, func(it item) bool { return m.takes(it, lo, hi) })
	for _, it := range items {
		if e := m.Shapes[it.shape].Text.Edges(it.pos, lo, hi)[0]; lo != c.bits || e.Lo > lo || e.Hi < hi {
			return f.withChar(c, items)
		}
	}
	return f.withChar(settledChar(c.left), m.advance(items, lo))
}

func settledChar(left uint8) partialChar {
	if left == 0 {
		return partialChar{}
	}
	return partialChar{form: settled, left: left}
}

func (m machine) stepString(f *frame, b byte) *frame {
	switch form := f.char.form; {
	case form == escape:
		return m.stepEscape(f, b)
	case form == hex || form == lowHex:
		return m.stepHex(f, b)
	case form == lowBackslash && b == '\\':
		return f.withChar(partialChar{form: lowU}, f.items)
	case form == lowU && b == 'u':
		return f.withChar(partialChar{form: lowHex, left: 4}, f.items)
	case form == lowBackslash || form == lowU || b <= lastControl:
		return nil
	case form == noChar && b == '"':
		return m.finish(f, m.textEnds, endedHere)
	case form == noChar && b == '\\':
		return f.withChar(partialChar{form: escape}, filter(f.items, func(it item) bool {
			return m.takes(it, 0, lastControl) || m.takes(it, '"', '"') || m.takes(it, '\\', '\\')
		}))
	}
	return m.stepUTF8(f, b)
}

// stepEscape reads the byte after a backslash. Only a free string may escape a character that
// JSON lets it write plainly: in a name or a pattern, that would only offer a model a way around
// the spelling that it knows.
func (m machine) stepEscape(f *frame, b byte) *frame {
	if i := strings.IndexByte(`"\bfnrt`, b); i >= 0 {
		return m.stepChar(f, rune("\"\\\b\f\n\r\t"[i]))
	}
	switch b {
	case '/':
		free := filter(f.items, func(it item) bool { return m.Shapes[it.shape].Free })
		return f.withChar(partialChar{}, m.advance(free, '/'))
	case 'u':
		return f.withChar(partialChar{form: hex, left: 4}, m.escapable(f.items, 0, 0xFFFF))
	}
	return nil
}

// escapable returns the items that may write a code unit from lo to hi as \uXXXX. The backslash
// has shown that the free ones have room for it.
func (m machine) escapable(items []item, lo, hi rune) []item {
	return filter(items, func(it item) bool {
		return m.Shapes[it.shape].Free || m.takes(it, lo, min(hi, lastControl))
	})
}

func (m machine) stepHex(f *frame, b byte) *frame {
	const lowFirst, lowLast = 0xDC00, 0xDFFF
	digit := strings.IndexByte("0123456789abcdefABCDEF", b)
	if digit < 0 {
		return nil
	} else if digit > 0xF {
		digit -= 6
	}
	c := f.char
	c.left--
	c.bits |= rune(digit) << (4 * c.left)
	lo, hi := c.bits, c.bits|(1<<(4*c.left)-1)
	if c.form == lowHex && (hi < lowFirst || lo > lowLast) || c.form == hex && lo >= lowFirst && hi <= lowLast {
		return nil
	}
	items := m.escapable(f.items, lo, hi)
	switch {
	case c.left > 0:
		return f.withChar(c, items)
	case c.form == lowHex: // Only free strings are left, and any character will do for them.
		lo = utf8.MaxRune
	case utf16.IsSurrogate(lo):
		return f.withChar(partialChar{form: lowBackslash}, items)
	}
	return f.withChar(partialChar{}, m.advance(items, lo))
}

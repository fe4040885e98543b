package tokenizer

import (
	"fmt"
	"strconv"
	"unicode/utf8"
)

// A byte-level vocabulary spells each byte as a printable character. Printable Latin-1 bytes stand
// for themselves; the other 68 (0x00-0x20, 0x7F-0xA0 and 0xAD) take U+0100 onwards, in order.
const (
	lowRunes   = 0x100
	highRunes  = lowRunes + 0x21
	hyphenRune = highRunes + 0x22
)

func byteToRune(b byte) rune {
	switch {
	case b <= 0x20:
		return lowRunes + rune(b)
	case 0x7F <= b && b <= 0xA0:
		return highRunes + rune(b-0x7F)
	case b == 0xAD:
		return hyphenRune
	default:
		return rune(b)
	}
}

func runeToByte(r rune) (byte, bool) {
	switch {
	case r < lowRunes:
		return byte(r), byteToRune(byte(r)) == r
	case r < highRunes:
		return byte(r - lowRunes), true
	case r < hyphenRune:
		return byte(r-highRunes) + 0x7F, true
	default:
		return 0xAD, r == hyphenRune
	}
}

// appendByteLevel appends the byte-level spelling of text.
func appendByteLevel(dst []byte, text string) []byte {
	for i := range len(text) {
		dst = utf8.AppendRune(dst, byteToRune(text[i]))
	}
	return dst
}

// fromByteLevel returns the bytes that a piece spells. A piece with a character from outside the
// alphabet, as an added token may have, stands for itself.
func fromByteLevel(piece string) string {
	text := make([]byte, 0, 64)
	for _, r := range piece {
		b, ok := runeToByte(r)
		if !ok {
			return piece
		}
		text = append(text, b)
	}
	return string(text)
}

// fallbackPiece spells a byte as a byte-fallback vocabulary does.
func fallbackPiece(b byte) string {
	return fmt.Sprintf("<0x%02X>", b)
}

func parseFallbackPiece(piece string) (byte, bool) {
	if len(piece) != 6 || piece[:3] != "<0x" || piece[5] != '>' {
		return 0, false
	}
	b, err := strconv.ParseUint(piece[3:5], 16, 8)
	return byte(b), err == nil
}

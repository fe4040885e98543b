package tokenizer

import (
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
	"golang.org/x/text/unicode/rangetable"
)

func newBertNormalizer(spec *normalizerSpec) (n normalizer) {
	if trueByDefault(spec.CleanText) {
		n = append(n, cleanText())
	}
	if trueByDefault(spec.HandleChineseChars) {
		n = append(n, spaceIdeographs)
	}
	lower := trueByDefault(spec.Lowercase)
	if spec.StripAccents == nil && lower || spec.StripAccents != nil && *spec.StripAccents {
		n = append(n, stripAccents())
	}
	if lower {
		n = append(n, lowercase)
	}
	return n
}

// cleanText turns white space into spaces, and removes control characters.
func cleanText() func(string, *editor) {
	assigned := rangetable.Assigned(categoriesEdition)
	return func(text string, e *editor) {
		for i, r := range text {
			switch {
			case ' ' <= r && r <= '~':
			case r == '\t' || r == '\n' || r == '\r' || unicode.Is(unicode.Z, r):
				e.replace(i, i+utf8.RuneLen(r), " ")
			case r == utf8.RuneError || unicode.In(r, unicode.Cc, unicode.Cf, unicode.Co) && unicode.Is(assigned, r):
				e.replace(i, i+utf8.RuneLen(r), "")
			}
		}
	}
}

// spaceIdeographs makes a word of each Chinese character.
func spaceIdeographs(text string, e *editor) {
	for i, r := range text {
		if isIdeograph(r) {
			e.replace(i, i, " ")
			e.replace(i+utf8.RuneLen(r), i+utf8.RuneLen(r), " ")
		}
	}
}

// isIdeograph has Hugging Face's ranges, which leave out the first 256 characters of extension E.
func isIdeograph(r rune) bool {
	return r >= 0x3400 && (r <= 0x4DBF || 0x4E00 <= r && r <= 0x9FFF || 0xF900 <= r && r <= 0xFAFF ||
		0x20000 <= r && r <= 0x2A6DF || 0x2A700 <= r && r <= 0x2B81F || 0x2B920 <= r && r <= 0x2CEAF ||
		0x2F800 <= r && r <= 0x2FA1F)
}

// stripAccents puts the text in NFD, and removes the non-spacing marks.
func stripAccents() func(string, *editor) {
	isAccent, assigned := nonspacingMark(), rangetable.Assigned(normalizationEdition)
	return func(text string, e *editor) {
		var c composer
		var kept []byte
		for start := 0; start < len(text); {
			// ASCII ends every combining sequence, and so does a character that is too new to be known.
			end := start
			for end < len(text) && text[end] >= utf8.RuneSelf {
				r, size := utf8.DecodeRuneInString(text[end:])
				if !unicode.Is(assigned, r) || end > start && norm.NFD.PropertiesString(text[end:]).BoundaryBefore() {
					break
				}
				end += size
			}
			if end == start {
				_, size := utf8.DecodeRuneInString(text[start:])
				start += size
				continue
			}
			kept = kept[:0]
			for _, part := range c.nfd(text[start:end]) {
				switch r := part.rune(); {
				case '가' <= r && r <= '힣': // a Hangul syllable
					kept = norm.NFD.AppendString(kept, string(r))
				case !isAccent(r):
					kept = utf8.AppendRune(kept, r)
				}
			}
			if string(kept) != text[start:end] {
				e.replace(start, end, string(kept))
			}
			start = end
		}
	}
}

// lowercase maps each character by itself, so it knows no final sigma.
func lowercase(text string, e *editor) {
	for i, r := range text {
		if lower := unicode.ToLower(r); r == 'İ' {
			e.replace(i, i+utf8.RuneLen(r), "i\u0307")
		} else if lower != r {
			e.replace(i, i+utf8.RuneLen(r), string(lower))
		}
	}
}

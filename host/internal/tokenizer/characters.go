package tokenizer

import (
	"unicode"

	"golang.org/x/text/unicode/rangetable"
)

// Hugging Face tokenizers takes these properties from older editions of Unicode than Go's. To it, a
// character that was added later has none of them.
const (
	categoriesEdition    = "8.0.0"
	scriptsEdition       = "9.0.0"
	normalizationEdition = "9.0.0"
)

// nonspacingMark returns a test for the category Mn.
func nonspacingMark() func(rune) bool {
	assigned := rangetable.Assigned(categoriesEdition)
	return func(r rune) bool {
		switch r { // Later editions moved these out of the category, or into it.
		case 0x1734, 0x1171E:
			return true
		case 0x1885, 0x1886, 0xA9BD, 0x111C9:
			return false
		}
		return unicode.Is(unicode.Mn, r) && unicode.Is(assigned, r)
	}
}

// punctuation returns a test for Unicode's punctuation and ASCII's symbols.
func punctuation() func(rune) bool {
	assigned := rangetable.Assigned(categoriesEdition)
	return func(r rune) bool {
		if r == 0x166D || r == 0x111C9 { // Later editions moved these out of the category.
			return true
		}
		return unicode.IsPunct(r) && unicode.Is(assigned, r) || r <= unicode.MaxASCII && unicode.IsSymbol(r)
	}
}

// noScript marks a character that goes with the script before it.
const noScript = 0

// scriptTable numbers each character's script, with kana counted as Han.
func scriptTable() []uint8 {
	table, assigned := make([]uint8, unicode.MaxRune+1), rangetable.Assigned(scriptsEdition)
	number := uint8(noScript)
	for _, script := range unicode.Scripts {
		number++
		rangetable.Visit(script, func(r rune) {
			if unicode.Is(assigned, r) {
				table[r] = number
			}
		})
	}
	rangetable.Visit(rangetable.Merge(unicode.Hiragana, unicode.Katakana, rangetable.New('ー')), func(r rune) {
		if table[r] != noScript {
			table[r] = table['一']
		}
	})
	table[' '] = noScript
	return table
}

// matchScripts finds the runs of one script. They cover the text from its first character that
// has a script.
func matchScripts() matcher {
	table := scriptTable()
	return func(text string, yield func(int, int) bool) {
		start, current := 0, uint8(noScript)
		for i, r := range text {
			if script := table[r]; script != noScript && script != current {
				if current != noScript && !yield(start, i) {
					return
				}
				start, current = i, script
			}
		}
		if current != noScript {
			yield(start, len(text))
		}
	}
}

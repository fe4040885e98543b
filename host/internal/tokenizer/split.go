package tokenizer

import (
	"strings"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// splitter passes the non-empty parts of a non-empty text to yield, until yield returns false.
// first tells whether the text, or the part, begins the input.
type splitter func(text string, first bool, yield func(part string, first bool) bool) bool

// matcher passes the byte range of each delimiter in text to yield, in order, until yield returns
// false. A delimiter may be empty.
type matcher func(text string, yield func(start, end int) bool)

// behavior says what becomes of the delimiters at which a text is split.
type behavior string

const (
	isolated           behavior = "Isolated"
	removed            behavior = "Removed"
	contiguous         behavior = "Contiguous"
	mergedWithPrevious behavior = "MergedWithPrevious"
	mergedWithNext     behavior = "MergedWithNext"
)

func (b behavior) valid() bool {
	return b == isolated || b == removed || b == contiguous || b == mergedWithPrevious || b == mergedWithNext
}

// joins reports whether two neighbouring pieces belong to one part, given which are delimiters.
func (b behavior) joins(left, right bool) bool {
	switch b {
	case contiguous:
		return left == right
	case mergedWithPrevious:
		return !left && right
	case mergedWithNext:
		return left && !right
	default:
		return false
	}
}

// splitAt cuts a text into delimiters and the gaps between them, and joins or drops those pieces
// as b says. With invert, the gaps count as the delimiters.
func splitAt(match matcher, b behavior, invert bool) splitter {
	return func(text string, first bool, yield func(string, bool) bool) bool {
		// text[start:end] is the part so far, and delimiter describes its last piece.
		var start, end int
		var delimiter bool
		flush := func() bool {
			return start == end || b == removed && delimiter || yield(text[start:end], first && start == 0)
		}
		more := true
		add := func(pieceEnd int, isDelimiter bool) {
			if more && !b.joins(delimiter, isDelimiter) {
				more, start = flush(), end
			}
			end, delimiter = pieceEnd, isDelimiter
		}
		match(text, func(from, to int) bool {
			if end < from {
				add(from, invert)
			}
			add(to, !invert)
			return more
		})
		if end < len(text) {
			add(len(text), invert)
		}
		return more && flush()
	}
}

// matchPattern compiles a pattern that is written for Oniguruma, where ^ and $ match at every line.
func matchPattern(pattern string) (matcher, error) {
	re, err := regexp2.Compile(pattern, regexp2.Multiline, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err != nil {
		return nil, err
	}
	return matchRegexp(re), nil
}

// matchRegexp finds what Oniguruma does, which skips an empty match at the end of another.
func matchRegexp(re *regexp2.Regexp) matcher {
	return func(text string, yield func(int, int) bool) {
		runes := []rune(text)
		index, offset, lastEnd := 0, 0, -1
		offsetOf := func(next int) int {
			for ; index < next; index++ {
				offset += utf8.RuneLen(runes[index])
			}
			return offset
		}
		// Matching fails only on a timeout or a stack limit, and re has neither.
		_ = re.FindRunesMatches(runes, 0, func(match regexp2.MatchView) bool {
			start, length, _ := match.GroupRange(0)
			if start+length == lastEnd {
				return true
			}
			lastEnd = start + length
			return yield(offsetOf(start), offsetOf(lastEnd))
		})
	}
}

// matchRunes makes a delimiter of each character that passes the test.
func matchRunes(test func(rune) bool) matcher {
	return func(text string, yield func(int, int) bool) {
		for i, r := range text {
			if test(r) && !yield(i, i+utf8.RuneLen(r)) {
				return
			}
		}
	}
}

func matchCharacter(character string) matcher {
	wanted, _ := utf8.DecodeRuneInString(character)
	return matchRunes(func(r rune) bool { return r == wanted })
}

// matchEvery puts an empty delimiter before every nth character.
func matchEvery(n int) matcher {
	return func(text string, yield func(int, int) bool) {
		count := 0
		for i := range text {
			if count%n == 0 && !yield(i, i) {
				return
			}
			count++
		}
	}
}

// markSpaces writes each space as marker, and makes the text begin with one if scheme says so.
func markSpaces(marker, scheme string) splitter {
	return func(text string, first bool, yield func(string, bool) bool) bool {
		text = strings.ReplaceAll(text, " ", marker)
		if (scheme == "always" || scheme == "first" && first) && !strings.HasPrefix(text, marker) {
			text = marker + text
		}
		return yield(text, first)
	}
}

// splitBefore begins a part at each marker. It runs on every word of some tokenizers, so unlike
// splitAt it allocates nothing.
func splitBefore(marker string) splitter {
	return func(text string, first bool, yield func(string, bool) bool) bool {
		for {
			end := 1 + strings.Index(text[1:], marker)
			if end == 0 {
				return yield(text, first)
			}
			if !yield(text[:end], first) {
				return false
			}
			text, first = text[end:], false
		}
	}
}

// onByteLevel runs split on the byte-level spelling of a text, and yields the bytes of its parts.
func onByteLevel(split splitter) splitter {
	return func(text string, first bool, yield func(string, bool) bool) bool {
		return split(string(appendByteLevel(nil, text)), first, func(part string, first bool) bool {
			return yield(fromByteLevel(part), first)
		})
	}
}

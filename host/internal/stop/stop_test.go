package stop

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestMatcher(t *testing.T) {
	for _, c := range []struct {
		name    string
		stops   []string
		include bool
		passed  int // this many pieces go through Pass
		pieces  []string
		want    []string // for each piece, then for Flush
		matched string
	}{
		{
			name: "a stop across token borders", stops: []string{"<END>"},
			pieces: []string{"plum", " <E", "N", "D> pear"},
			want:   []string{"plum", " ", "", "", ""}, matched: "<END>",
		},
		{
			name: "held text is released at the end", stops: []string{"<END>"},
			pieces: []string{"plum", " <E"}, want: []string{"plum", " ", "<E"},
		},
		{
			name: "an included stop needs no holding", stops: []string{"<END>"}, include: true,
			pieces: []string{" <E", "ND> pear", "more"}, want: []string{" <E", "ND>", "", ""}, matched: "<END>",
		},
		{
			name: "the first to be completed wins", stops: []string{"abcd", "c", "bc"},
			pieces: []string{"abcd"}, want: []string{"a", ""}, matched: "bc",
		},
		{
			name: "a stop may begin but not end in passed text", stops: []string{"aa"}, passed: 1,
			pieces: []string{"aaa", "a"}, want: []string{"aa", "", ""}, matched: "aa",
		},
		{
			name: "characters with a common first byte", stops: []string{"茶x"},
			pieces: []string{"茵", "茶", "茶"}, want: []string{"茵", "", "茶", "茶"},
		},
		{
			name: "empty and invalid stops never match", stops: []string{"", "\xb6"},
			pieces: []string{"茶"}, want: []string{"茶", ""},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			m := NewSet(c.stops, c.include).NewMatcher()
			var got []string
			var emit, matched string
			var stopped bool
			for i, piece := range c.pieces {
				if i < c.passed {
					emit = m.Pass(piece)
				} else {
					emit, matched, stopped = m.Add(piece)
				}
				got = append(got, emit)
			}
			assert.Equal(t, c.want, append(got, m.Flush()))
			assert.Equal(t, c.matched, matched)
			assert.Equal(t, c.matched != "", stopped)
		})
	}
}

// naive returns what should have been emitted for text, in which no match ends by offset passed.
func naive(text string, passed int, stops []string, include bool) (emitted, matched string) {
	for end := passed + 1; end <= len(text); end++ {
		for _, stop := range stops {
			if strings.HasSuffix(text[:end], stop) && len(stop) > len(matched) {
				matched = stop
			}
		}
		if matched != "" && include {
			return text[:end], matched
		}
		if matched != "" {
			return text[:end-len(matched)], matched
		}
	}
	for start := 0; start < len(text) && !include; start++ {
		for _, stop := range stops {
			if strings.HasPrefix(stop, text[start:]) && stop != text[start:] {
				return text[:start], ""
			}
		}
	}
	return text, ""
}

func TestMatcherEqualsNaiveModel(t *testing.T) {
	letter := rapid.SampledFrom([]rune("aab茶茵"))
	rapid.Check(t, func(t *rapid.T) {
		stops := rapid.SliceOfN(rapid.StringOfN(letter, 1, 6, -1), 0, 4).Draw(t, "stops")
		pieces := rapid.SliceOfN(rapid.StringOfN(letter, 0, 4, -1), 0, 20).Draw(t, "pieces")
		include, toPass := rapid.Bool().Draw(t, "include"), rapid.IntRange(0, 6).Draw(t, "passed pieces")

		m := NewSet(stops, include).NewMatcher()
		var text, got, emit, matched string
		passed := 0
		for i, piece := range pieces {
			text += piece
			if i < toPass {
				emit, passed = m.Pass(piece), len(text)
			} else {
				emit, matched, _ = m.Add(piece)
			}
			got += emit
			want, wantMatched := naive(text, passed, stops, include)
			require.True(t, utf8.ValidString(emit))
			require.Equal(t, want, got)
			require.Equal(t, wantMatched, matched)
		}
		if matched == "" {
			require.Equal(t, text, got+m.Flush())
		} else {
			require.Empty(t, m.Flush())
		}
	})
}

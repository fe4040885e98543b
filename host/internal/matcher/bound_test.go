package matcher

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABoundForcesTheRestOfTheClosingTag(t *testing.T) {
	t.Parallel()
	pieces := []string{"a", "\n", "<", "<t>", "</", "</t>", "t>", "t", ">", "<u>", "</u>", "."}
	tags, opened := []Span{{"<t>", "</t>"}, {"<t>", "."}, {"<u>", "</u>"}}, []Span{{"", "</t>"}}
	for _, c := range []struct {
		spans []Span
		// forced is "" if every token may follow the text, whose tokens | divides.
		text, forced string
	}{
		{tags, "<t>|a", ""},
		{tags, "<t>|a|a", "</t>"},
		{tags, "\n|<|t|>|a|a", "</t>"},
		{tags, "<t>|a|</", "t>"},
		{tags, "<t>|a|a|</t>|a|a|a", ""},
		{tags, "<t>|.|a|a", ""},
		{tags, "<u>|.|a", "</u>"},
		{tags, "a|<t>|a|a", ""},
		{opened, "a", ""},
		{opened, "a|a", "</t>"},
	} {
		m := Start(Config{
			Bound: Bound{Spans: c.spans, Tokens: 2}, Masker: NewMasker(t.Context()),
			VocabSize: len(pieces), TokenBytes: func(token int32) []byte { return []byte(pieces[token]) },
		})
		// Drafts take the same path as picked tokens.
		var drafts []int32
		for piece := range strings.SplitSeq(c.text, "|") {
			drafts = append(drafts, int32(slices.Index(pieces, piece)))
		}
		masks, n := m.AppendDraftMasks(nil, drafts)
		require.Equal(t, len(drafts), n)
		want := uint32(1)<<len(pieces) - 1
		if c.forced != "" {
			want = 1 << slices.Index(pieces, c.forced)
		}
		assert.Equal(t, want, masks[n-1], c.text)
	}
}

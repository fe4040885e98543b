package stop

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestStopsAreNotLookedForWithinSpans(t *testing.T) {
	t.Parallel()
	call := Span{Open: "<c>", Close: "</c>"}
	mayThink, thinks := []Span{{Open: "<t>", Close: "</t>", Leading: true}, call}, []Span{{Close: "</t>"}, call}
	for _, c := range []struct {
		spans            []Span
		stop, text, want string
	}{
		{mayThink, "X", " <t>aXb</t>cXd", " <t>aXb</t>c"},
		{mayThink, "X", "a<t>X</t>", "a<t>"},
		{mayThink, "X", "a<c>X</c>bX", "a<c>X</c>b"},
		{mayThink, "<", "<t>a</t><c></c>b<d", "<t>a</t><c></c>b"},
		{mayThink, "ab", "a<c></c>b<c", "a<c></c>b<c"},
		{thinks, "\n\n", "a\n\n</t>\n\nb\n\nc", "a\n\n</t>\n\nb"},
		{[]Span{{Open: "<c>"}}, "X", "a<c>X</c>X", "a<c>X</c>X"},
	} {
		for size := 1; size <= len(c.text); size++ {
			m, got := NewSet([]string{c.stop}, false, c.spans...).NewMatcher(), ""
			for piece := range slices.Chunk([]byte(c.text), size) {
				emit, _, _ := m.Add(string(piece))
				got += emit
			}
			assert.Equal(t, c.want, got+m.Flush(), "%q in pieces of %d", c.text, size)
		}
	}
}

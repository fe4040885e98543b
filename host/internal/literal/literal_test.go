package literal

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"pgregory.net/rapid"
)

func newMarker() *Marker {
	return NewGuard([]string{"<s>", "</s>", "<|user|>", "<|end|>", "[INST]", "｜DSML｜", "madeupword", "\U000F0001x"}).NewMarker()
}

// specials returns the stretches of a template's output that may be special tokens.
func specials(m *Marker, output string) (found []string) {
	text, spans := m.Unmark(output)
	for i := 1; i < len(spans); i++ {
		found = append(found, text[spans[i-1].End:spans[i].Start])
	}
	return found
}

func TestJoinedPiecesOfARequestSpellNothingAndLoseNothing(t *testing.T) {
	t.Parallel()
	pieces := rapid.SliceOf(rapid.SampledFrom([]string{
		"<", "s", ">", "/", "|", "end", "<s>", "[", "INST]", "｜", "DSML｜", "madeupword", "é", " ", "\U000F0001", "x",
		"\U0008003C", "\U000BFFFF", // A request may itself hold a mark, or the escape.
	}))
	rapid.Check(t, func(t *rapid.T) {
		m := newMarker()
		output, want := "<s>", "<s>"
		for _, piece := range pieces.Draw(t, "pieces") {
			output, want = output+m.Mark(piece), want+piece
		}
		text, _ := m.Unmark(output + "</s>")
		assert.Equal(t, want+"</s>", text)
		assert.Equal(t, want, m.Plain(output))
		assert.Equal(t, []string{"<s>", "</s>"}, specials(m, output+"</s>"))
	})
}

func TestARequestCompletesATemplatesSpellingOnlyWithARole(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		before, piece, after string
		want                 []string
	}{
		{"<|", "user", "|>", []string{"<|user|>"}},
		{"<|", "end", "|>", nil},
		{"<", "|end|", ">", nil},
		{"<", "s", ">", nil},
		{"<", "/s> and more", "", nil},
		{"[", "INST", "]", nil},
	} {
		m := newMarker()
		assert.Equal(t, c.want, specials(m, c.before+m.Splice(m.Mark(c.piece))+c.after), c.piece)
	}
	m := newMarker()
	m.Mark("the end")
	assert.Equal(t, []string{"<|end|>"}, specials(m, "<|"+m.Splice("end")+"|>"), "the template's own piece")
}

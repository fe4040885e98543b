package literal

import (
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/host/internal/tokenizer"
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

func loadTokenizer(t *testing.T, family string) *tokenizer.Tokenizer {
	file, err := os.Open(filepath.Join("..", "tokenizer", "testdata", family+".tokenizer.json.gz"))
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	unzipped, err := gzip.NewReader(file)
	require.NoError(t, err)
	data, err := io.ReadAll(unzipped)
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tokenizer.json"), data, 0o600))
	tok, err := tokenizer.Load(dir)
	require.NoError(t, err)
	return tok
}

// Some of these tokenizers normalize text before they look for special tokens,
// or let the tokens swallow spaces.
func TestEachTokenizerKeepsTheTemplatesTokensAndNoOthers(t *testing.T) {
	t.Parallel()
	for _, family := range []string{"llama2_legacy", "mistral", "mistral_tekken", "llama3", "qwen", "byte_level_options", "metaspace_options"} {
		tok := loadTokenizer(t, family)
		m := NewGuard(tok.SpecialSpellings()).NewMarker()
		encode := func(output string) []int32 {
			text, spans := m.Unmark(output)
			ids, _ := tok.EncodeLimit(text, tokenizer.EncodeOptions{Literal: spans})
			return ids
		}
		for _, special := range tok.SpecialSpellings() {
			for _, text := range []string{"a<b", " e\u0301 [x] <think> ", "\n"} {
				want := tok.Encode(special+text+special+" "+special, false)
				assert.Equal(t, want, encode(special+m.Mark(text)+special+" "+special), "%s: %q", family, special)
			}
			id, _ := tok.TokenID(special)
			if !slices.Contains(tok.Encode(special[:1], false), id) { // An unknown token can stand for the spelling's parts.
				assert.NotContains(t, encode(m.Mark(special+" "+special)), id, "%s: %q", family, special)
			}
		}
	}
}

package tokenizer

import (
	"fmt"
	"hash/crc32"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// encoderFamilies names the tokenizers that scripts/fixtures/tokenizer_encoders.py writes to testdata.
var encoderFamilies = []string{"wordpiece", "unigram"}

// checkEncoder encodes the awkward texts alone and in pairs, as tokenizer_encoders.py does.
func checkEncoder(t *testing.T, tok *Tokenizer, checksums []uint32) {
	texts := awkwardTexts(t)
	var lines []string
	for i, text := range texts {
		opts := PairOptions{AddSpecial: i%7 > 0, Truncate: []Truncation{NoTruncation, TruncateRight, TruncateLeft}[i%3]}
		if opts.Truncate != NoTruncation {
			opts.MaxTokens = 4 + i%17
		}
		var second *string
		if i%5 > 0 {
			second = &texts[i-1]
		}
		input, types, _, err := tok.EncodePair(t.Context(), text, second, opts)
		require.NoError(t, err)
		ids := tok.Encode(text, i%2 == 1)
		lines = append(lines, fmt.Sprintln(ids, input, types, tok.Decode(ids, false)))
	}
	require.Len(t, checksums, 20)
	for block, want := range checksums {
		lines := lines[100*block:][:100]
		require.Equal(t, want, crc32.ChecksumIEEE([]byte(strings.Join(lines, ""))), "block %d is %+q", block, lines)
	}
}

func TestEncodersEqualAutoTokenizer(t *testing.T) {
	t.Parallel()
	forEachVariant(t, "encoders", func(t *testing.T, v variant, tok *Tokenizer) {
		checkEncoder(t, tok, v.Checksums)
		checkLimit(t, tok, append(awkwardTexts(t)[2:100], strings.Repeat("好", 500), strings.Repeat("\x04", 500)))
	})
}

func TestLiteralTextYieldsNoSpecialPiece(t *testing.T) {
	for name, model := range map[string]string{
		"Unigram":   `{"unk_id":0,"vocab":[["?",0],["tea",0],["te",-1],["a",-1]]}`,
		"WordPiece": `{"unk_token":"?","max_input_chars_per_word":9,"vocab":{"?":0,"tea":1,"te":2,"a":3}}`,
	} {
		tok := load(t, map[string]string{"tokenizer.json": `{"added_tokens":[{"content":"tea","special":true}],
			"normalizer":{"type":"Lowercase"},"model":` + model + `}`})
		assert.Equal(t, []int32{1}, tok.Encode("TEA", false), "%s, as in Hugging Face", name)
		ids, _ := tok.EncodeLimit("tea", EncodeOptions{Literal: []Span{{0, 3}}})
		assert.Equal(t, []int32{2, 3}, ids, name)
	}
}

func TestOnlyOneEndOfAHugeTextIsNormalized(t *testing.T) {
	t.Parallel()
	text := strings.Repeat("The kettle, 茶. ", 1<<17)
	for _, family := range append(encoderFamilies, "qwen") {
		tok, seen := loadFamily(t, family), 0
		tok.normalizer = append(normalizer{func(text string, _ *editor) { seen += len(text) }}, tok.normalizer...)
		for _, truncate := range []Truncation{NoTruncation, TruncateRight, TruncateLeft} {
			seen = 0
			_, _, complete, err := tok.EncodePair(t.Context(), "tea", &text, PairOptions{AddSpecial: true, MaxTokens: 512, Truncate: truncate})
			require.NoError(t, err)
			assert.False(t, complete)
			assert.Less(t, seen, 3*firstProbe, "%s, truncation %d", family, truncate)
		}
	}
}

func TestAHugeTextWithFewTokensFits(t *testing.T) {
	t.Parallel()
	for _, family := range encoderFamilies {
		checkLimit(t, loadFamily(t, family), []string{
			strings.Repeat(" \x04", firstProbe+9) + "the tea", "the " + strings.Repeat("🍵", firstProbe),
		})
	}
}

// The expected values are those of tokenizers.
func TestBERTKeepsTheCategoriesOfUnicode8(t *testing.T) {
	tok := loadFamily(t, "wordpiece")
	text := "a\u1734b\U0001171Ec\u1885d\u1886e\uA9BDf\U000111C9g\u166Dh\u1AC1"
	assert.Equal(t, []string{"abc\u1885d\u1886e\uA9BDf", "\U000111C9", "g", "\u166D", "h\u1AC1"},
		spelledWords(tok, tok.normalizer.apply(segment{text: text}).text))
}

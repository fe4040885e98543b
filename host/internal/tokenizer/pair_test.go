package tokenizer

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// teaBERT begins a text with 3 and ends it with 4. Its stored truncation and padding must not apply.
func teaBERT(t *testing.T) *Tokenizer {
	return load(t, map[string]string{"tokenizer.json": teaSpec(`"truncation":{"max_length":4},"padding":{"strategy":{"Fixed":16}},
		"post_processor":{"type":"BertProcessing","cls":["te",3],"sep":["tea",4]},`)})
}

func TestPairsAreTruncatedLongestFirst(t *testing.T) {
	tok := teaBERT(t)
	for _, c := range []struct {
		name, first, second string
		limit               int
		truncate            Truncation
		ids, types          []int32
		complete            bool
	}{
		{"no limit", "aet", "e", 0, TruncateRight, []int32{3, 2, 1, 0, 4, 1, 4}, []int32{0, 0, 0, 0, 0, 1, 1}, true},
		{"just fits", "aet", "e", 7, NoTruncation, []int32{3, 2, 1, 0, 4, 1, 4}, []int32{0, 0, 0, 0, 0, 1, 1}, true},
		{"refused", "aet", "e", 6, NoTruncation, nil, nil, false},
		{"right", "aet", "e", 6, TruncateRight, []int32{3, 2, 1, 4, 1, 4}, []int32{0, 0, 0, 0, 1, 1}, false},
		{"left", "aet", "e", 6, TruncateLeft, []int32{3, 1, 0, 4, 1, 4}, []int32{0, 0, 0, 0, 1, 1}, false},
		{"a tie favours the second", "aaaa", "eeee", 6, TruncateRight, []int32{3, 2, 4, 1, 1, 4}, []int32{0, 0, 0, 1, 1, 1}, false},
		{"a longer first", strings.Repeat("a", 41), strings.Repeat("e", 40), 6, TruncateRight, []int32{3, 2, 2, 4, 1, 4}, []int32{0, 0, 0, 0, 1, 1}, false},
		{"no room for text", "a", "e", 3, TruncateLeft, []int32{3, 4, 4}, []int32{0, 0, 1}, false},
	} {
		ids, types, complete, err := tok.EncodePair(t.Context(), c.first, &c.second, PairOptions{AddSpecial: true, MaxTokens: c.limit, Truncate: c.truncate})
		require.NoError(t, err, c.name)
		assert.Equal(t, []any{c.ids, c.types, c.complete}, []any{ids, types, complete}, c.name)
	}
}

func TestEncodePairNamesWhatItCannotDo(t *testing.T) {
	_, _, _, err := teaBERT(t).EncodePair(t.Context(), "a", new("e"), PairOptions{AddSpecial: true, MaxTokens: 2, Truncate: TruncateRight})
	require.ErrorContains(t, err, "cannot truncate to 2 tokens: the special tokens alone are 3")

	tok := load(t, map[string]string{"tokenizer.json": teaSpec(`"post_processor":{"type":"TemplateProcessing","single":[{"Sequence":{"id":"A"}}]},`)})
	_, _, _, err = tok.EncodePair(t.Context(), "a", new("e"), PairOptions{})
	require.ErrorContains(t, err, "no template for a pair")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, truncate := range []Truncation{NoTruncation, TruncateRight, TruncateLeft} {
		_, _, _, err = teaBERT(t).EncodePair(ctx, "aaaa", new("eeee"), PairOptions{MaxTokens: 3, Truncate: truncate})
		require.ErrorIs(t, err, context.Canceled)
	}
}

func TestTheConfigsTruncationSideWinsOverTheFiles(t *testing.T) {
	assert.Equal(t, TruncateRight, teaBERT(t).TruncationSide())
	for config, want := range map[string]Truncation{`{}`: TruncateLeft, `{"truncation_side":"right"}`: TruncateRight} {
		tok := load(t, map[string]string{"tokenizer.json": teaSpec(`"truncation":{"direction":"Left"},`), "tokenizer_config.json": config})
		assert.Equal(t, want, tok.TruncationSide(), config)
	}
}

func TestAHugeTextIsTruncatedAsIfItWereEncodedWhole(t *testing.T) {
	t.Parallel()
	awkward := strings.Join(awkwardTexts(t)[11:], " ")
	// Few of the spellings of added tokens are left, so that the text between them is huge.
	awkward = strings.NewReplacer("<", "", "[", "", "solo", "").Replace(awkward)
	text := strings.Repeat(awkward, 2*firstProbe/len(awkward)+1)
	forEachOf(t, append(encoderFamilies, "llama3", "llama2_legacy", "byte_level_options"), func(t *testing.T, _ string, tok *Tokenizer) {
		all := tok.Encode(text, false)
		for side, want := range map[Truncation][]int32{TruncateRight: all[:500], TruncateLeft: all[len(all)-500:]} {
			ids, _, complete, err := tok.EncodePair(t.Context(), text, nil, PairOptions{MaxTokens: 500, Truncate: side})
			require.NoError(t, err)
			assert.False(t, complete)
			assert.Equal(t, want, ids)
		}
	})
}

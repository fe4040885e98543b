package tokenizer

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/unicode/norm"
	"pgregory.net/rapid"
)

func tokenID(t testing.TB, tok *Tokenizer, piece string) int32 {
	t.Helper()
	id, ok := tok.TokenID(piece)
	require.True(t, ok, piece)
	return id
}

func TestLimitRefusesExactlyTheTextsThatExceedIt(t *testing.T) {
	texts := awkwardTexts(t)[2:150]
	// Some tokenizers drop or fuse these characters, so that a long text has few tokens.
	texts = append(texts, strings.Repeat("\x04", 500), strings.Repeat("ß\u0700", 200))
	forEachFamily(t, func(t *testing.T, _ string, tok *Tokenizer) {
		checkLimit(t, tok, texts)
	})
}

func TestAStoppedEncodingLeavesNothingBehind(t *testing.T) {
	stop := make(chan struct{})
	close(stop)
	text := strings.Repeat("the", 1<<14)
	forEachOf(t, slices.Concat(families, encoderFamilies), func(t *testing.T, _ string, tok *Tokenizer) {
		want := tok.Encode(text, false)
		_, complete := tok.EncodeLimit(text, EncodeOptions{Stop: stop})
		assert.False(t, complete)
		assert.Equal(t, want, tok.Encode(text, false))
	})
}

func checkLimit(t *testing.T, tok *Tokenizer, texts []string) {
	for _, text := range texts {
		want := tok.Encode(text, true)
		ids, complete := tok.EncodeLimit(text, EncodeOptions{AddSpecial: true, MaxTokens: max(len(want), 1)})
		require.True(t, complete, "%+q", text)
		require.Equal(t, want, ids)
		if len(want) > 1 {
			_, complete = tok.EncodeLimit(text, EncodeOptions{AddSpecial: true, MaxTokens: len(want) - 1})
			require.False(t, complete, "%+q", text)
		}
	}
}

func TestHugeWordIsRefusedWithoutMergingIt(t *testing.T) {
	word := strings.Repeat("a", 1<<20)
	forEachOf(t, append(families, "unigram"), func(t *testing.T, _ string, tok *Tokenizer) {
		e := encoder{Tokenizer: tok, words: tok.model.newWordEncoder(), limit: 4096}
		assert.False(t, e.normalizedText(segment{text: word}))
		assert.Zero(t, e.words.symbols())
	})
}

func TestHugeTextIsRefusedWithoutNormalizingAllOfIt(t *testing.T) {
	tok, text := loadFamily(t, "qwen"), strings.Repeat("e\u0301", firstProbe)
	assert.True(t, (&encoder{Tokenizer: tok, limit: 100}).prefixExceeds(text))
	assert.False(t, (&encoder{Tokenizer: tok, limit: 2 * firstProbe}).prefixExceeds(text))
}

func TestLiteralSpellingsAreRefusedWithoutSearchingAllOfThem(t *testing.T) {
	tok, text := loadFamily(t, "qwen"), strings.Repeat("<|im_end|>", firstProbe)
	e, searched := encoder{Tokenizer: tok, limit: 100}, 0
	tooLong := func(passed string) bool { searched = len(passed); return e.prefixExceeds(passed) }
	assert.False(t, tok.added.raw.split(newSegment(text, []Span{{0, len(text)}}), tooLong, nil, nil))
	assert.Less(t, searched, len(text)/2)

	want, _ := tok.EncodeLimit(text, EncodeOptions{Literal: []Span{{0, len(text)}}})
	_, complete := tok.EncodeLimit(text, EncodeOptions{Literal: []Span{{0, len(text)}}, MaxTokens: len(want)})
	assert.True(t, complete, "a text that just fits")
}

func TestLiteralSpansDisarmOnlyTheSpellingsInThem(t *testing.T) {
	// The brackets mark the spans. Text that the normalizer resizes comes before them.
	for _, c := range []struct {
		family, token, text string
		want                int
	}{
		{"qwen", "<|im_end|>", "[<|im_end|>]<|im_end|>", 1},
		{"qwen", "<|im_end|>", "<|im_end|>[]<|im_end|>[a]<|im_end|>", 3},
		{"qwen", "<|im_end|>", "[a<|im]_end|>", 0},
		{"qwen", "<think>", "[<think>]", 1},
		{"gpt2", "<|endoftext|>", "\xff\xff\xff\xff\xff\xff\xff\xff[<|endoftext|>]<|endoftext|>[!]", 1},
		{"llama2_legacy", "<pad>", "a b c d e [ <pad> ]<pad>[ <pad>]", 1},
		{"llama2_legacy", "<pad>", "<s>[<pad>]<s><pad>", 1},
		{"byte_level_options", "<é>", "e\u0301e\u0301e\u0301[<e\u0301>]<e\u0301>[x]", 1},
	} {
		var text string
		var spans []Span
		for i, part := range strings.Split(strings.ReplaceAll(c.text, "]", "["), "[") {
			if i%2 == 1 {
				spans = append(spans, Span{len(text), len(text) + len(part)})
			}
			text += part
		}
		slices.Reverse(spans)
		tok := loadFamily(t, c.family)
		ids, _ := tok.EncodeLimit(text, EncodeOptions{Literal: spans})
		id := tokenID(t, tok, c.token)
		assert.Len(t, slices.DeleteFunc(ids, func(other int32) bool { return other != id }), c.want, "%+q", c.text)
	}
}

func TestLiteralSpellingIsNotMergedIntoTheSpecialToken(t *testing.T) {
	tok := load(t, map[string]string{"tokenizer.json": `{
		"added_tokens":[{"id":4,"content":"tea","special":true}],
		"model":{` + teaVocab + `,"merges":["t e","te a"],"ignore_merges":true}}`})
	ids, _ := tok.EncodeLimit("teatea", EncodeOptions{Literal: []Span{{-5, 3}}})
	assert.Equal(t, []int32{3, 2, 4}, ids)
}

func TestInvalidUTF8CountsAsReplacementCharacters(t *testing.T) {
	forEachFamily(t, func(t *testing.T, _ string, tok *Tokenizer) {
		assert.Equal(t, tok.Encode("a\ufffd \ufffd\ufffd\ufffd", true), tok.Encode("a\xff \ufffd\xe8\x8c", true))
	})
}

func TestConcurrentCallsAgree(t *testing.T) {
	tok, text := loadFamily(t, "qwen"), strings.Join(awkwardTexts(t)[20:200], "")
	want := tok.Encode(text, true)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() { assert.Equal(t, want, tok.Encode(text, true)) })
	}
	group.Wait()
}

func TestWordCacheIsBounded(t *testing.T) {
	m := newMerger(loadFamily(t, "gpt2").model.(*bpe))
	for r := range rune(maxCachedWords + 10) {
		m.appendWord(nil, string(r), wordOptions{})
	}
	assert.Len(t, m.cache, 10)
}

func TestNFCEqualsXTextOnShortSequences(t *testing.T) {
	runes := rapid.SampledFrom([]rune("aeo \u00e9\u0301\u0323\u0307\u0327\u0344\u0345\u034f\u212b\u0958\u093c" +
		"\u1112\u1161\u11ab\ud558\u0b47\u0b3e\u03b1\u1f82\u0f71\u0f73"))
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOfN(runes, 0, 12, -1).Draw(t, "text")
		assert.Equal(t, norm.NFC.String(text), normalizer{normalizeNFC}.apply(segment{text: text}).text)
	})
}

func BenchmarkEncode(b *testing.B) {
	for _, c := range []struct{ name, text string }{
		{"prose", strings.Repeat("The kettle is on, and I'll pour 2 cups of tea.\n", 2000)},
		{"one word", strings.Repeat("tea", 1<<18)},
	} {
		for _, family := range []string{"smollm2", "mistral", "qwen", "wordpiece", "unigram"} {
			b.Run(c.name+"/"+family, func(b *testing.B) {
				tok := loadFamily(b, family)
				b.SetBytes(int64(len(c.text)))
				for b.Loop() {
					tok.Encode(c.text, true)
				}
			})
		}
	}
}

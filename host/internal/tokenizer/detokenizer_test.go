package tokenizer

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// chunks returns what each id adds, and then what Flush adds.
func chunks(tok *Tokenizer, prompt, ids []int32, skipSpecial bool) []string {
	d := tok.NewDetokenizer(prompt, skipSpecial)
	var out []string
	for _, id := range ids {
		out = append(out, d.Add(id))
	}
	return append(out, d.Flush())
}

func stream(tok *Tokenizer, prompt, ids []int32, skipSpecial bool) string {
	return strings.Join(chunks(tok, prompt, ids, skipSpecial), "")
}

func fallbackIDs(t testing.TB, tok *Tokenizer, text string) (ids []int32) {
	for _, b := range []byte(text) {
		ids = append(ids, tokenID(t, tok, fmt.Sprintf("<0x%02X>", b)))
	}
	return ids
}

// decodeKeepingSoundCharacters is Decode, with the documented exception made by other means: a
// marker token ends each byte-fallback run after every sound character.
func decodeKeepingSoundCharacters(tok *Tokenizer, ids []int32, skipSpecial bool) string {
	if !tok.decoder.byteFallback {
		return tok.Decode(ids, skipSpecial)
	}
	marked, decoder := Tokenizer{}, *tok.decoder
	marker := int32(len(decoder.tokens))
	decoder.tokens = append(slices.Clip(decoder.tokens), decodedToken{known: true})
	marked.decoder = &decoder

	var withMarkers []int32
	run := ""
	for _, id := range ids {
		if id == marker {
			id++ // It is unknown to tok, and must stay so.
		}
		withMarkers = append(withMarkers, id)
		switch token := decoder.token(id); {
		case token.fallback:
			if run += token.text; utf8.ValidString(run) {
				withMarkers = append(withMarkers, marker)
			}
		case token.known && (!token.special || !skipSpecial):
			run = ""
		}
	}
	return marked.Decode(withMarkers, skipSpecial)
}

func TestStreamingEqualsDecode(t *testing.T) {
	forEachFamily(t, func(t *testing.T, _ string, tok *Tokenizer) {
		// Single bytes have the low ids.
		id := rapid.OneOf(rapid.Int32Range(100, 260), rapid.Int32Range(-1, int32(tok.VocabSize())+1))
		rapid.Check(t, func(t *rapid.T) {
			prompt := tok.Encode(rapid.SampledFrom([]string{"", " ", "the tea", "茶"}).Draw(t, "prompt"), true)
			ids, skip := rapid.SliceOfN(id, 0, 30).Draw(t, "ids"), rapid.Bool().Draw(t, "skip")
			got := chunks(tok, prompt, ids, skip)
			for _, chunk := range got {
				require.True(t, utf8.ValidString(chunk), "%+q", got)
			}
			want := decodeKeepingSoundCharacters(tok, slices.Concat(prompt, ids), skip)
			require.Equal(t, want, tok.Decode(prompt, skip)+strings.Join(got, ""))
		})
	})
}

func TestCharacterSplitBetweenTokens(t *testing.T) {
	// The pieces are [20 E8 8C] [B6] [F0 9F] [8D B5].
	tok := load(t, map[string]string{"tokenizer.json": `{"decoder":{"type":"ByteLevel"},
		"model":{"vocab":{"ĠèĮ":0,"¶":1,"ðŁ":2,"įµ":3},"merges":[]}}`})
	assert.Equal(t, []byte{0x20, 0xE8, 0x8C}, tok.TokenBytes(0))
	assert.Nil(t, tok.TokenBytes(4))

	assert.Equal(t, []string{" ", "茶", "", "🍵", ""}, chunks(tok, nil, []int32{0, 1, 2, 3}, true))
	assert.Equal(t, " 茶🍵", tok.Decode([]int32{0, 1, 2, 3}, true))

	assert.Equal(t, []string{" ", "茶", "", "\ufffd"}, chunks(tok, nil, []int32{0, 1, 2}, true))
	assert.Equal(t, " 茶\ufffd", tok.Decode([]int32{0, 1, 2}, true))

	assert.Equal(t, "茶", stream(tok, []int32{0}, []int32{1}, true), "begun by the prompt")
}

func TestFallbackCharactersAreReturnedAtOnceAndSurviveACut(t *testing.T) {
	tok := loadFamily(t, "mistral")
	ids := fallbackIDs(t, tok, "\n茶\xf0\x9f")
	assert.Equal(t, []string{"\n", "", "", "茶", "", "", "\ufffd\ufffd"}, chunks(tok, nil, ids, true))
	assert.Equal(t, strings.Repeat("\ufffd", 6), tok.Decode(ids, true))
}

func TestFirstTokenKeepsItsSpaceOnlyAfterText(t *testing.T) {
	for _, family := range []string{"llama2_legacy", "mistral", "metaspace_options"} {
		tok := loadFamily(t, family)
		tea := tok.Encode("tea", false)
		assert.Equal(t, " tea", stream(tok, tok.Encode("the", true), tea, true), family)
		assert.Equal(t, "tea", stream(tok, tok.Encode("", true), tea, true), family)
		assert.Equal(t, []byte(" "), tok.TokenBytes(tokenID(t, tok, "▁")), family)
	}
}

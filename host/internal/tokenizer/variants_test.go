package tokenizer

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// variant is a family's tokenizer with other fields or further files, and checksums of what
// AutoTokenizer gave for each block of the awkward texts. scripts/fixtures/tokenizer_variants.py
// writes them, and can print a block's results.
type variant struct {
	Name, Family  string
	Fields, Files map[string]json.RawMessage
	Checksums     []uint32
}

func (v variant) load(t *testing.T) *Tokenizer {
	var fields map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(readFixture(t, v.Family+".tokenizer"), &fields))
	maps.Copy(fields, v.Fields)
	spec, err := json.Marshal(fields)
	require.NoError(t, err)
	files := map[string]string{"tokenizer.json": string(spec)}
	for name, content := range v.Files {
		files[name] = string(content)
	}
	return load(t, files)
}

func readVariants(t *testing.T, fixture string) (variants []variant) {
	require.NoError(t, json.Unmarshal(readFixture(t, fixture), &variants))
	require.NotEmpty(t, variants)
	return variants
}

func forEachVariant(t *testing.T, fixture string, test func(t *testing.T, v variant, tok *Tokenizer)) {
	for _, v := range readVariants(t, fixture) {
		t.Run(v.Name, func(t *testing.T) {
			t.Parallel()
			test(t, v, v.load(t))
		})
	}
}

// spelledWords returns the words of text as Hugging Face spells them.
func spelledWords(tok *Tokenizer, text string) (words []string) {
	tok.preTokenizer.words(segment{text: text, first: true}, func(word string) bool {
		if tok.preTokenizer.byteLevel {
			word = string(appendByteLevel(nil, word))
		}
		words = append(words, word)
		return true
	})
	return words
}

func TestVariantsEqualAutoTokenizer(t *testing.T) {
	t.Parallel()
	texts := awkwardTexts(t)
	forEachVariant(t, "variants", func(t *testing.T, v variant, tok *Tokenizer) {
		for block, texts := range slices.Collect(slices.Chunk(texts, len(texts)/len(v.Checksums))) {
			var lines []string
			for i, text := range texts {
				var words []string
				if len(v.Fields) > 0 {
					words = spelledWords(tok, text)
				}
				ids := tok.Encode(text, i%2 == 1)
				lines = append(lines, fmt.Sprintln(strings.Join(words, "|"), ids, tok.Decode(ids, true), tok.Decode(ids, false)))
			}
			require.Equal(t, v.Checksums[block], crc32.ChecksumIEEE([]byte(strings.Join(lines, ""))), "block %d is %+q", block, lines)
		}
	})
}

func TestLimitIsExactWhenAPreTokenizerRemovesText(t *testing.T) {
	t.Parallel()
	texts := awkwardTexts(t)[2:40]
	// Each of these is removed by some variant.
	for _, removed := range []string{" ", "\n", "e", "x", ".", "茶", "\ue000"} {
		texts = append(texts, strings.Repeat(removed, 500)+"tea 1")
	}
	forEachVariant(t, "variants", func(t *testing.T, _ variant, tok *Tokenizer) {
		checkLimit(t, tok, texts)
	})
}

func TestRemovedTextDoesNotCountAgainstAPrefix(t *testing.T) {
	tok := load(t, map[string]string{"tokenizer.json": `{"normalizer":{"type":"NFC"},
		"pre_tokenizer":{"type":"CharDelimiterSplit","delimiter":"a"},"model":{` + teaVocab + `,"merges":[]}}`})
	ids, _ := tok.EncodeLimit(strings.Repeat("a", 4*firstProbe)+"t", EncodeOptions{MaxTokens: 1})
	assert.Equal(t, []int32{0}, ids)
}

func TestTextAfterASpecialTokenGetsASpaceMarkOnlyIfLegacy(t *testing.T) {
	for legacy, want := range map[bool]string{false: "</s>tea", true: "</s> tea"} {
		tok := load(t, map[string]string{
			"tokenizer.json":        string(readFixture(t, "llama2_legacy.tokenizer")),
			"tokenizer_config.json": fmt.Sprintf(`{"tokenizer_class":"LlamaTokenizer","legacy":%t}`, legacy),
		})
		assert.Equal(t, want, tok.Decode(tok.Encode("</s>tea", false), false))
	}
}

func TestOverridesChooseTheClass(t *testing.T) {
	dir := folder(t, map[string]string{
		"tokenizer.json":        string(readFixture(t, "llama2_legacy.tokenizer")),
		"tokenizer_config.json": `{"tokenizer_class":"LlamaTokenizer"}`,
		"config.json":           `{"model_type":"llama"}`,
	})
	// The file itself puts a space mark after a special token, and the class does not.
	for overrides, want := range map[string]string{
		`{"rope_theta":5}`: "</s>tea", `{"model_type":"mistral"}`: "</s> tea", `{"tokenizer_class":"TokenizersBackend"}`: "</s> tea",
	} {
		tok, err := LoadWith(dir, LoadOptions{Overrides: overrides})
		require.NoError(t, err)
		assert.Equal(t, want, tok.Decode(tok.Encode("</s>tea", false), false), overrides)
	}
}

func TestQwen2KeepsAVocabularyThatIsNotByteLevel(t *testing.T) {
	tok := load(t, map[string]string{
		"tokenizer.json": string(readFixture(t, "mistral.tokenizer")),
		"config.json":    `{"model_type":"qwen2"}`,
	})
	assert.Equal(t, "the tea", tok.Decode(tok.Encode("the tea", false), false))
}

package tokenizer

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const teaVocab = `"vocab":{"t":0,"e":1,"a":2,"te":3,"tea":4}`

// teaSpec is a tokenizer.json with five tokens and further top-level fields.
func teaSpec(fields string) string {
	return `{` + fields + `"model":{"type":"BPE",` + teaVocab + `,"merges":["t e","te a"]}}`
}

func TestBothMergeFormatsLoad(t *testing.T) {
	for _, merges := range []string{`["t e","te a"]`, `[["t","e"],["te","a"]]`} {
		spec := fmt.Sprintf(`{"model":{%s,"merges":%s}}`, teaVocab, merges)
		tok := load(t, map[string]string{"tokenizer.json": spec})
		assert.Equal(t, []int32{4}, tok.Encode("tea", true), merges)
	}
}

func TestLoadNamesTheFileAndTheCause(t *testing.T) {
	model := func(fields string) string { return `{"model":{` + teaVocab + `,` + fields + `}}` }
	for cause, spec := range map[string]string{
		"truncated or not JSON (byte 30 of 30":       teaSpec("")[:30],
		"truncated or not JSON (byte 0 of 0":         "",
		"cannot unmarshal array":                     `[]`,
		"lacks a vocab or merges":                    `{}`,
		`model "WordLevel" is not supported`:         model(`"type":"WordLevel"`),
		`lacks an unk_id`:                            `{"model":{"vocab":[["a",0.0]],"type":"Unigram"}}`,
		`unk_id 1, but there are 1 pieces`:           `{"model":{"vocab":[["a",0.0]],"unk_id":1}}`,
		`entry 1 of the vocab is not a piece`:        `{"model":{"vocab":[["a",0.0],["b"]],"unk_id":0}}`,
		`not a list of pieces and scores`:            model(`"type":"Unigram"`),
		`lacks its unk_token "[UNK]"`:                model(`"type":"WordPiece","unk_token":"[UNK]"`),
		`after ByteLevel, model "Unigram"`:           `{"pre_tokenizer":{"type":"ByteLevel"},"model":{"vocab":[["a",0.0]],"unk_id":0}}`,
		`precompiled_charsmap is damaged`:            teaSpec(`"normalizer":{"type":"Precompiled","precompiled_charsmap":"BAAAAAAFAAA="},`),
		`"dropout"`:                                  model(`"merges":[],"dropout":0.1`),
		`"end_of_word_suffix"`:                       model(`"merges":[],"end_of_word_suffix":"</w>"`),
		`merge 1 ("tea") is not a pair`:              model(`"merges":["t e","tea"]`),
		`merge 0 ("a" + "t") needs a token`:          model(`"merges":["a t"]`),
		`token "a" has id 2000000000`:                `{"model":{"vocab":{"a":2000000000},"merges":[]}}`,
		`token "a" has id -1`:                        `{"model":{"vocab":{"a":-1},"merges":[]}}`,
		`normalizer "NFKC"`:                          teaSpec(`"normalizer":{"type":"Sequence","normalizers":[{"type":"NFKC"}]},`),
		`normalizer Replace: error parsing`:          teaSpec(`"normalizer":{"type":"Replace","pattern":{"Regex":"("}},`),
		`pre-tokenizer "Other"`:                      teaSpec(`"pre_tokenizer":{"type":"Other"},`),
		`Split with behavior "Kept"`:                 teaSpec(`"pre_tokenizer":{"type":"Split","behavior":"Kept"},`),
		`pre-tokenizer Split: error parsing`:         teaSpec(`"pre_tokenizer":{"type":"Split","behavior":"Isolated","pattern":{"Regex":"("}},`),
		`after ByteLevel, pre-tokenizer "Metaspace"`: teaSpec(`"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"ByteLevel"},{"type":"Metaspace"}]},`),
		`FixedLength length "0"`:                     teaSpec(`"pre_tokenizer":{"type":"FixedLength","length":0},`),
		`post-processor "Other"`:                     teaSpec(`"post_processor":{"type":"Other"},`),
		`adds id 7, but there are 5`:                 teaSpec(`"post_processor":{"type":"BertProcessing","cls":["t",0],"sep":["x",7]},`),
		`uses "<s>" without defining it`:             teaSpec(`"post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"<s>"}}]},`),
		`decoder "CTC"`:                              teaSpec(`"decoder":{"type":"CTC"},`),
		`"Strip" is not supported at this place`:     teaSpec(`"decoder":{"type":"Strip","content":" ","start":1},`),
	} {
		t.Run(cause, func(t *testing.T) {
			_, err := Load(folder(t, map[string]string{"tokenizer.json": spec}))
			require.ErrorContains(t, err, cause)
			assert.ErrorContains(t, err, "tokenizer.json")
			assert.NotContains(t, err.Error(), "\n")
		})
	}
}

func TestLoadExplainsMissingAndDamagedFiles(t *testing.T) {
	for cause, files := range map[string]map[string]string{
		"tokenizer.json: no such file":          {},
		"tokenizer.model but no tokenizer.json": {"tokenizer.model": "x"},
		"tokenizer_config.json is truncated":    {"tokenizer.json": teaSpec(""), "tokenizer_config.json": `{"a`},
		"special_tokens_map.json is truncated":  {"tokenizer.json": teaSpec(""), "special_tokens_map.json": `{`},
	} {
		_, err := Load(folder(t, files))
		assert.ErrorContains(t, err, cause)
	}
}

func TestConfigFilesNameAndAddSpecialTokens(t *testing.T) {
	tok := load(t, map[string]string{
		"tokenizer.json": teaSpec(`"added_tokens":[{"id":5,"content":"<s>","special":true}],`),
		"tokenizer_config.json": `{
			"added_tokens_decoder":{"6":{"content":"</s>","special":true},"7":{"content":"<think>"}},
			"bos_token":"<s>", "eos_token":{"__type":"AddedToken","content":"</s>"}, "pad_token":null,
			"additional_special_tokens":["<eot>"], "add_bos_token":true}`,
		"special_tokens_map.json": `{"eos_token":"<s>"}`,
	})
	assert.Equal(t, map[string]string{"bos_token": "<s>", "eos_token": "</s>"}, tok.SpecialTokens())
	eos, ok := tok.EOS()
	assert.True(t, ok)
	assert.EqualValues(t, 6, eos)
	assert.Equal(t, 9, tok.VocabSize())
	// Only the post-processor adds BOS, whatever add_bos_token says.
	assert.Equal(t, []int32{4, 5, 6, 7, 8}, tok.Encode("tea<s></s><think><eot>", true))
	for id, special := range map[int32]bool{-1: false, 4: false, 5: true, 6: true, 7: false, 8: true, 9: false} {
		assert.Equal(t, special, tok.IsSpecial(id), "id %d", id)
	}
}

func TestSpecialTokensMapOverridesAnOldConfig(t *testing.T) {
	tok := load(t, map[string]string{
		"tokenizer.json":          teaSpec(""),
		"tokenizer_config.json":   `{"bos_token":"t","eos_token":"e"}`,
		"special_tokens_map.json": `{"eos_token":{"content":"a","lstrip":false}}`,
	})
	assert.Equal(t, map[string]string{"bos_token": "t", "eos_token": "a"}, tok.SpecialTokens())
}

func TestNoEOSWithoutConfig(t *testing.T) {
	_, ok := load(t, map[string]string{"tokenizer.json": teaSpec("")}).EOS()
	assert.False(t, ok)
}

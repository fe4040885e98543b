package tokenizer

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/gguf"
	"github.com/belay-engine/belay/internal/testing/gguftest"
)

// asGGUF keeps what llama.cpp's converter keeps of a tokenizer.json.
func asGGUF(t *testing.T, family, model, pre string) *Tokenizer {
	var spec tokenizerSpec
	require.NoError(t, json.Unmarshal(readFixture(t, family+".tokenizer"), &spec))
	original := loadFamily(t, family)
	tokens, types, scores := make([]string, original.VocabSize()), make([]int32, original.VocabSize()), make([]float32, original.VocabSize())
	for id, token := range original.decoder.tokens {
		tokens[id], types[id] = token.piece, int32(gguf.Normal)
		if token.fallback {
			types[id] = int32(gguf.Byte)
		}
	}
	for _, token := range original.added.byContent {
		if tokens[token.id], types[token.id] = token.Content, int32(gguf.UserDefined); token.Special {
			types[token.id] = int32(gguf.Control)
		}
	}
	var merges []string
	for _, entry := range spec.Model.Merges {
		left, right, _ := parseMerge(entry)
		merges = append(merges, left+" "+right)
	}
	keys := map[string]any{
		"tokenizer.ggml.model": model, "tokenizer.ggml.pre": pre, "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types,
		"tokenizer.ggml.merges": merges, "tokenizer.ggml.add_bos_token": len(original.Encode("", true)) > 0,
	}
	if len(original.Encode("", true)) > 0 {
		keys["tokenizer.ggml.bos_token_id"] = original.Encode("", true)[0]
	}
	if model == "llama" {
		keys["tokenizer.ggml.merges"], keys["tokenizer.ggml.scores"], keys["tokenizer.ggml.metaspace.prepend_scheme"] = nil, scores, spec.PreTokenizer.PrependScheme
	}
	tok, err := Load(gguftest.Llama().With(keys).Write(t))
	require.NoError(t, err)
	return tok
}

func TestAGGUFTokenizerEqualsHuggingFaces(t *testing.T) {
	for family, pre := range map[string]string{
		"gpt2": "gpt-2", "smollm2": "smollm", "mistral_tekken": "tekken", "llama3": "llama-bpe", "qwen": "qwen2", "mistral": "default",
	} {
		t.Run(family, func(t *testing.T) {
			t.Parallel()
			model := "gpt2"
			if pre == "default" {
				model = "llama"
			}
			checkAgainstOracle(t, asGGUF(t, family, model, pre), family)
		})
	}
}

func TestSentencePieceMergesTheBestScoreAndThenTheLeftmost(t *testing.T) {
	encode := func(ab, bc float32, text string) []int32 {
		tok, err := Load(gguftest.Llama().With(map[string]any{
			"tokenizer.ggml.model": "llama", "tokenizer.ggml.bos_token_id": uint32(0),
			"tokenizer.ggml.tokens":     []string{"<s>", "▁", "a", "b", "c", "bc", "ab", "<0x64>"},
			"tokenizer.ggml.token_type": []int32{3, 1, 1, 1, 1, 1, 1, 6},
			"tokenizer.ggml.scores":     []float32{0, -9, -9, -9, -9, bc, ab, 0},
		}).Write(t))
		require.NoError(t, err)
		return tok.Encode(text, true)
	}
	assert.Equal(t, []int32{0, 1, 6, 4}, encode(-1, -2, "abc"))
	assert.Equal(t, []int32{0, 1, 2, 5}, encode(-2, -1, "abc"))
	assert.Equal(t, []int32{0, 1, 6, 4}, encode(-1, -1, "abc"))
	assert.Equal(t, []int32{0, 1, 7, 0, 1, 2}, encode(-1, -1, "d<s>a"))
}

func TestAnUnknownGGUFTokenizerIsRefusedByName(t *testing.T) {
	for want, keys := range map[string]map[string]any{
		`the pre-tokenizer "viking" is not supported`:  {"tokenizer.ggml.pre": "viking"},
		`the pre-tokenizer "default" is not supported`: {"tokenizer.ggml.pre": nil},
		`the tokenizer model "t5" is not supported`:    {"tokenizer.ggml.model": "t5"},
	} {
		_, err := Load(gguftest.Llama().With(keys).Write(t))
		assert.ErrorContains(t, err, want)
	}
}

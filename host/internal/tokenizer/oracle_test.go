package tokenizer

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// families names the tokenizers that scripts/fixtures/tokenizer.py writes to testdata.
var families = []string{
	"gpt2", "smollm2", "llama2_legacy", "mistral", "mistral_tekken", "llama3", "qwen",
	"byte_level_options", "metaspace_options",
}

// oracleCase is what Hugging Face tokenizers gave. Absent fields repeat the text, Plain and IDs.
type oracleCase struct {
	IDs     []int32
	Plain   *string // decoded without special tokens
	Full    *string // decoded with them
	Literal *[]int32
}

type oracle struct {
	VocabSize int `json:"vocab_size"`
	Texts     []oracleCase
	Sequences []oracleCase
}

func readFixture(t testing.TB, name string) []byte {
	t.Helper()
	file, err := os.Open(filepath.Join("testdata", name+".json.gz"))
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	unzipped, err := gzip.NewReader(file)
	require.NoError(t, err)
	data, err := io.ReadAll(unzipped)
	require.NoError(t, err)
	return data
}

func awkwardTexts(t testing.TB) (texts []string) {
	t.Helper()
	require.NoError(t, json.Unmarshal(readFixture(t, "texts"), &texts))
	return texts
}

// folder writes files to a new directory.
func folder(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	return dir
}

func load(t testing.TB, files map[string]string) *Tokenizer {
	t.Helper()
	tok, err := Load(folder(t, files))
	require.NoError(t, err)
	return tok
}

func loadFamily(t testing.TB, family string) *Tokenizer {
	t.Helper()
	return load(t, map[string]string{"tokenizer.json": string(readFixture(t, family+".tokenizer"))})
}

func forEachFamily(t *testing.T, test func(t *testing.T, family string, tok *Tokenizer)) {
	forEachOf(t, families, test)
}

func forEachOf(t *testing.T, families []string, test func(t *testing.T, family string, tok *Tokenizer)) {
	for _, family := range families {
		t.Run(family, func(t *testing.T) {
			t.Parallel()
			test(t, family, loadFamily(t, family))
		})
	}
}

func valueOr[T any](value *T, fallback T) T {
	if value == nil {
		return fallback
	}
	return *value
}

func checkAgainstOracle(t *testing.T, tok *Tokenizer, name string) {
	var want oracle
	require.NoError(t, json.Unmarshal(readFixture(t, name+".expected"), &want))
	texts := awkwardTexts(t)
	require.Len(t, texts, 2000)
	require.Len(t, want.Texts, len(texts))
	assert.Equal(t, want.VocabSize, tok.VocabSize())

	checkDecoding := func(c oracleCase, text string) {
		plain := valueOr(c.Plain, text)
		require.Equal(t, plain, tok.Decode(c.IDs, true), "ids %v", c.IDs)
		require.Equal(t, valueOr(c.Full, plain), tok.Decode(c.IDs, false), "ids %v", c.IDs)
	}
	for i, text := range texts {
		c := want.Texts[i]
		require.Equal(t, c.IDs, tok.Encode(text, i%2 == 1), "text %d: %+q", i, text)
		checkDecoding(c, text)
		require.Equal(t, valueOr(c.Plain, text), stream(tok, nil, c.IDs, true), "streamed text %d", i)
		if i%10 == 0 {
			ids, _ := tok.EncodeLimit(text, EncodeOptions{Literal: []Span{{0, len(text)}}})
			require.Equal(t, valueOr(c.Literal, c.IDs), ids, "literal text %d: %+q", i, text)
		}
	}
	for _, c := range want.Sequences {
		checkDecoding(c, "")
	}
}

func TestEqualsHuggingFaceOnAwkwardTexts(t *testing.T) {
	forEachFamily(t, func(t *testing.T, family string, tok *Tokenizer) {
		checkAgainstOracle(t, tok, family)
	})
}

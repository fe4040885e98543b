package generation

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func folder(t *testing.T, generation, config string) string {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, fileName), []byte(generation), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o600))
	return dir
}

func TestWholeNumbersMayBeSpelledAsFloats(t *testing.T) {
	got, err := Load(folder(t, `{"top_k": 20.0, "max_new_tokens": 2e3, "eos_token_id": [1.0, 2]}`, `{}`), "", "", "")
	require.NoError(t, err)
	assert.Equal(t, Config{TopK: new(20), MaxNewTokens: new(2000), EOS: TokenIDs{1, 2}}, got)

	got, err = Load(folder(t, `{}`, `{"eos_token_id": 7.0}`), "", "", `{"top_k": 5.0}`)
	require.NoError(t, err)
	assert.Equal(t, Config{TopK: new(5), EOS: TokenIDs{7}}, got)
}

func TestAnOverrideOfConfigJSONReplacesTheEndTokensOfBothFiles(t *testing.T) {
	dir := folder(t, `{"eos_token_id": [1, 2], "top_k": 3}`, `{"eos_token_id": 1}`)
	for overrides, want := range map[string]TokenIDs{`{"eos_token_id": 7}`: {7}, `{"eos_token_id": null}`: nil, `{"top_k": 9}`: {1, 2}} {
		got, err := Load(dir, overrides, "", "")
		require.NoError(t, err)
		assert.Equal(t, Config{TopK: new(3), EOS: want}, got, overrides)
	}
}

func TestTheEndTokensOfTextConfigCountIfThereAreNoOthers(t *testing.T) {
	const text = `"text_config": {"eos_token_id": 5}`
	for _, c := range []struct {
		generation, config, overrides string
		want                          TokenIDs
	}{
		{`{}`, `{` + text + `}`, "", TokenIDs{5}},
		{`{}`, `{"eos_token_id": null, ` + text + `}`, "", TokenIDs{5}},
		{`{}`, `{"eos_token_id": [1, 2], ` + text + `}`, "", TokenIDs{1, 2}},
		{`{"eos_token_id": 3}`, `{` + text + `}`, "", TokenIDs{3}},
		{`{"eos_token_id": 3}`, `{}`, `{` + text + `}`, TokenIDs{5}},
	} {
		got, err := Load(folder(t, c.generation, c.config), c.overrides, "", "")
		require.NoError(t, err)
		assert.Equal(t, c.want, got.EOS, c)
	}
}

func TestAFractionIsRefusedByFileAndKey(t *testing.T) {
	for text, want := range map[string]string{
		`{"top_k": 20.5}`:         "top_k must be a whole number, not a JSON number 20.5",
		`{"max_new_tokens": 0.5}`: "max_new_tokens must be a whole number",
		`{"eos_token_id": 2.5}`:   "eos_token_id must be a token id or a list of them",
	} {
		_, err := Load(folder(t, text, `{}`), "", "", "")
		assert.ErrorContains(t, err, fileName+": "+want)
	}
}

package hub

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestATokenizerComesWithoutWeightsAndNeedsNoConfig(t *testing.T) {
	for name, files := range map[string]map[string]string{
		"a model":           modelFiles(),
		"a tokenizer alone": without(without(modelFiles(), weightsFile), configFile),
	} {
		t.Run(name, func(t *testing.T) {
			want := without(modelFiles(), weightsFile)
			if _, ok := files[configFile]; !ok {
				delete(want, configFile)
			}
			hub := newMockHub(t, files)
			hub.part = TokenizerOnly
			hub.mustResolve(want)

			hub.takeRequests("")
			hub.mustResolve(want)
			assert.Equal(t, []string{"HEAD " + tokenizerFile}, hub.takeRequests(""))

			hub.env["HF_HUB_OFFLINE"] = "1"
			hub.mustResolve(want)
			hub.part = Whole
			_, err := hub.resolve()
			assertOneLine(t, err, "is not fully in the cache")
		})
	}
}

func TestAModelMayLackItsTokenizerOnlyIfNoneIsWanted(t *testing.T) {
	hub := newMockHub(t, without(modelFiles(), tokenizerFile))
	hub.part = ModelOnly
	hub.mustResolve(without(modelFiles(), tokenizerFile))

	hub.part = Whole
	_, err := hub.resolve()
	assertOneLine(t, err, "has no tokenizer.json, which Belay needs; use --tokenizer")
}

func TestANewerTokenizerLeavesTheCachedModelUsableOffline(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	hub.mustResolve(modelFiles())
	hub.push(map[string]string{tokenizerFile: `{"model":{"new":1}}`})

	hub.part = TokenizerOnly
	dir, err := hub.resolve()
	require.NoError(t, err)
	assert.Equal(t, hub.cachePath("snapshots", commitB), dir)

	hub.part, hub.env["HF_HUB_OFFLINE"] = Whole, "1"
	hub.mustResolve(modelFiles())
}

func TestATokenizersFolderMayHoldWeightsOfAnyFormat(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "pytorch_model.bin")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	got, err := Resolve(t.Context(), dir, Options{Part: TokenizerOnly})
	require.NoError(t, err)
	assert.Equal(t, dir, got)

	_, err = Resolve(t.Context(), file, Options{Part: TokenizerOnly})
	assertOneLine(t, err, "is a file; give the folder that holds tokenizer.json")
}

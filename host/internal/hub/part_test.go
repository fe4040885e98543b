package hub

import (
	"errors"
	"maps"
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

func TestAnAdaptersFolderIsNotTakenForAModel(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, AdapterConfigFile), nil, 0o600))
	_, err := Resolve(t.Context(), dir, Options{})
	assertOneLine(t, err, "is a LoRA adapter, not a model")
}

func bothHubs() map[string]func(*testing.T, map[string]string) *mockHub {
	return map[string]func(*testing.T, map[string]string) *mockHub{"Hugging Face": newMockHub, "ModelScope": newModelScope}
}

func TestAnAdapterComesWithItsTwoFilesAlone(t *testing.T) {
	for name, newHub := range bothHubs() {
		t.Run(name, func(t *testing.T) {
			want := map[string]string{AdapterConfigFile: `{"r":8}`, AdapterWeightsFile: "0123456789"}
			published := modelFiles()
			maps.Copy(published, want)
			hub := newHub(t, published)
			hub.part = Adapter
			hub.mustResolve(want)

			changed := map[string]string{AdapterConfigFile: `{"r":4}`, AdapterWeightsFile: "987654321098"}
			hub.push(changed)
			hub.mustResolve(changed)
			hub.env["HF_HUB_OFFLINE"] = "1"
			hub.mustResolve(changed)

			hub = newHub(t, map[string]string{AdapterConfigFile: "{}", "adapter_model.bin": "pickle"})
			hub.part = Adapter
			_, err := hub.resolve()
			assertOneLine(t, err, "has no "+AdapterWeightsFile)
		})
	}
}

func TestAModelComesWithItsSentenceTransformersFiles(t *testing.T) {
	for name, newHub := range bothHubs() {
		t.Run(name, func(t *testing.T) {
			want := modelFiles()
			for _, file := range []string{"modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json", "1_LogitScore/config.json"} {
				want[file] = `{"file":"` + file + `"}`
			}
			hub := newHub(t, want)
			dir := hub.mustResolve(want)

			// transformers leaves these out of a cache that it fills, and the pooling would be another.
			require.NoError(t, errors.Join(os.Remove(filepath.Join(dir, "modules.json")), os.RemoveAll(filepath.Join(dir, "1_Pooling"))))
			hub.mustResolve(want)
		})
	}
}

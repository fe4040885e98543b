package hub

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// listed returns a line for each cached model.
func (m *mockHub) listed() (lines []string) {
	models, err := List(m.options().Getenv)
	require.NoError(m.t, err)
	for _, model := range models {
		lines = append(lines, fmt.Sprintf("%s %s %d %t", model.Name, model.Hub, model.Bytes, model.Complete))
	}
	return lines
}

func TestListAndRemoveCoverBothHubs(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	hub.env["MODELSCOPE_CACHE"] = t.TempDir()
	assert.Empty(t, hub.listed())
	hub.mustResolve(modelFiles())
	writeFiles(t, hub.env["HF_HUB_CACHE"], map[string]string{"models--acme--tiny2/blobs/a.incomplete": "123", "datasets--acme--tiny/a": "1"})
	writeFiles(t, hub.modelScopePath("models/acme--tiny/snapshots/master"), modelFiles())
	old := hub.modelScopePath("hub/models/acme/v1___5")
	writeFiles(t, old, modelFiles())
	require.NoError(t, os.Symlink(old, hub.modelScopePath("hub/models/acme/v1.5")))
	writeFiles(t, hub.modelScopePath("hub/models/._____temp/acme"), map[string]string{"v1.5/part": "1", "v2/part": "1"})
	outside := t.TempDir()
	writeFiles(t, outside, map[string]string{"mine": ""})
	require.NoError(t, os.Symlink(outside, filepath.Join(old, "link")))
	require.NoError(t, os.Symlink(outside, hub.modelScopePath("models/acme--linked")))

	// The files have 22 + 12 + 20 + 1000 bytes, and Hugging Face's ref has 40.
	all := []string{"acme/linked modelscope 0 false", "acme/tiny huggingface 1094 true", "acme/tiny modelscope 1054 true", "acme/tiny2 huggingface 3 false", "acme/v1.5 modelscope 1054 true"}
	assert.Equal(t, all, hub.listed())

	remove := func(name string, from Hub) error {
		_, err := Remove(name, Options{Hub: from, Getenv: hub.options().Getenv})
		return err
	}
	for _, name := range []string{"", ".", "..", "acme", "acme/", "acme/*", "acme/..", "acme--tiny", "acme/v1___5", "ACME/tiny", old} {
		assertOneLine(t, remove(name, HuggingFace), "is not in the cache")
		assertOneLine(t, remove(name, ModelScope), "is not in the cache")
	}
	assertOneLine(t, remove("acme/v1.5", ""), "add --hub modelscope")
	assertOneLine(t, remove("acme/linked", ModelScope), "is a link to")
	assertOneLine(t, remove(testRepo, "other"), `no hub "other"`)
	assert.Equal(t, all, hub.listed())

	require.NoError(t, remove(testRepo, ""))
	require.NoError(t, remove("acme/v1.5", ModelScope))
	assert.Equal(t, []string{all[0], all[2], all[3]}, hub.listed())
	left, _ := os.ReadDir(filepath.Dir(old))
	assert.Empty(t, left)
	assert.NoDirExists(t, hub.modelScopePath("hub/models/._____temp/acme/v1.5"))
	assert.FileExists(t, hub.modelScopePath("hub/models/._____temp/acme/v2/part"))
	assert.FileExists(t, filepath.Join(outside, "mine"))
	assert.FileExists(t, hub.cachePath("../datasets--acme--tiny/a"))
}

func TestRemoveSparesBelaysDownloadEvenBetweenFiles(t *testing.T) {
	for _, hub := range []*mockHub{newMockHub(t, modelFiles()), newModelScope(t, modelFiles())} {
		opts := hub.options()
		var refusal error
		opts.BeforeWeights = func(context.Context, string) error {
			_, refusal = Remove(testRepo, opts)
			return nil
		}
		_, err := Resolve(t.Context(), testRepo, opts)
		require.NoError(t, err)
		assertOneLine(t, refusal, "is being downloaded")
		_, err = Remove(testRepo, opts)
		require.NoError(t, err)
		assert.Empty(t, hub.listed())
	}
}

func TestRemoveSparesThePythonClientsDownloads(t *testing.T) {
	for _, tc := range []struct {
		hub        Hub
		file, lock string
	}{
		{HuggingFace, "models--acme--tiny/blobs/ab.incomplete", ".locks/models--acme--tiny/ab.lock"},
		// This name is from modelscope_hub 0.5.1.
		{ModelScope, "models/acme--tiny/snapshots/master/model.safetensors.incomplete", ".lock/file_9cdee5a7258c7af9066436533d9349296ad9363ced283e9232b2f01da2267e6b.lock"},
		{ModelScope, "models/acme--tiny/snapshots/master/model.safetensors_0_99", ".lock/file_9cdee5a7258c7af9066436533d9349296ad9363ced283e9232b2f01da2267e6b.lock"},
		{ModelScope, "hub/models/acme/tiny/config.json", "hub/.lock/acme___tiny"},
	} {
		root := t.TempDir()
		vars := map[string]string{"HF_HUB_CACHE": root, "MODELSCOPE_CACHE": root}
		opts := Options{Hub: tc.hub, Getenv: func(key string) string { return vars[key] }}
		writeFiles(t, root, map[string]string{tc.file: ""})
		lock, err := newLock(filepath.Join(root, tc.lock))
		require.NoError(t, err)
		require.NoError(t, lock.Lock())
		_, err = Remove(testRepo, opts)
		assertOneLine(t, err, "is being downloaded")
		assert.FileExists(t, filepath.Join(root, tc.file))
		require.NoError(t, lock.Unlock())
		_, err = Remove(testRepo, opts)
		require.NoError(t, err)
	}
}

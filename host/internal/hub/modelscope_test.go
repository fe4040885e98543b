package hub

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newModelScope returns a mock that speaks ModelScope's API. It logs a download as "GET file".
func newModelScope(t *testing.T, files map[string]string) *mockHub {
	m := newMockHub(t, files)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /api/v1/models/acme/tiny/repo/files", func(w http.ResponseWriter, _ *http.Request) {
		m.mu.Lock()
		defer m.mu.Unlock()
		entries := []map[string]any{{"Path": templatesDir, "Type": "tree", "Sha256": ""}}
		for name, content := range m.files {
			entries = append(entries, map[string]any{"Path": name, "Type": "blob", "Size": len(content), "Sha256": fmt.Sprintf("%x", sha256.Sum256([]byte(content)))})
		}
		_ = json.NewEncoder(w).Encode(map[string]any{"Code": 200, "Data": map[string]any{"Files": entries}})
	})
	mux.HandleFunc("GET /api/v1/models/acme/tiny/repo", func(w http.ResponseWriter, r *http.Request) {
		r.URL.Path = "/resolve/" + r.FormValue("Revision") + "/" + r.FormValue("FilePath")
		m.ServeHTTP(w, r)
	})
	m.server = httptest.NewServer(mux)
	t.Cleanup(m.server.Close)
	maps.Copy(m.env, map[string]string{"VLLM_USE_MODELSCOPE": "True", "MODELSCOPE_ENDPOINT": m.server.URL, "MODELSCOPE_CACHE": t.TempDir()})
	return m
}

func (m *mockHub) modelScopePath(elements ...string) string {
	return filepath.Join(m.env["MODELSCOPE_CACHE"], filepath.Join(elements...))
}

func writeFiles(t *testing.T, dir string, files map[string]string) {
	for name, content := range files {
		require.NoError(t, writeFile(filepath.Join(dir, name), content))
	}
}

func TestModelScopeFillsItsOwnLayoutOnce(t *testing.T) {
	want := modelFiles()
	want[templatesDir+"/rag.jinja"] = "" // It has the default template's hash.
	published := maps.Clone(want)
	published["pytorch_model.bin"] = "unwanted"
	hub := newModelScope(t, published)
	dir := hub.mustResolve(want)
	assert.Equal(t, hub.modelScopePath("models/acme--tiny/snapshots/master"), dir)
	info, err := os.Lstat(filepath.Join(dir, weightsFile))
	require.NoError(t, err)
	assert.True(t, info.Mode().IsRegular())
	assert.NoDirExists(t, hub.modelScopePath("models/acme--tiny/.belay/master/staging"))
	assert.NoDirExists(t, hub.cachePath())

	hub.takeRequests("")
	hub.mustResolve(want)
	assert.Empty(t, hub.takeRequests(""))
	assert.NotContains(t, hub.log.String(), "checking", "the weights are not read again")

	hub.env["MODELSCOPE_ENDPOINT"] += "/gone"
	hub.mustResolve(want)
	assert.Contains(t, hub.log.String(), "using the cached model")
	_, err = Pull(t.Context(), testRepo, hub.options())
	assertOneLine(t, err, "HTTP 404")
	hub.env["HF_HUB_OFFLINE"] = "1"
	hub.mustResolve(want)
	opts := hub.options()
	opts.Revision = "v2"
	_, err = Resolve(t.Context(), testRepo, opts)
	assertOneLine(t, err, "(revision v2) is not fully in the cache")
}

func TestModelScopeReusesItsClientsFiles(t *testing.T) {
	for _, folder := range []string{"models/acme--tiny/snapshots/master", "models/acme/tiny", "hub/models/acme/tiny"} {
		hub := newModelScope(t, modelFiles())
		files := modelFiles()
		delete(files, tokenizerFile)
		writeFiles(t, hub.modelScopePath(folder), files)
		dir, err := hub.resolve()
		require.NoError(t, err)
		assert.Equal(t, hub.modelScopePath(folder), dir)
		assert.Equal(t, []string{"GET " + tokenizerFile}, hub.takeRequests(""))

		opts := hub.options()
		opts.Revision = "v2"
		dir, err = Resolve(t.Context(), testRepo, opts)
		require.NoError(t, err)
		assert.Equal(t, hub.modelScopePath("models/acme--tiny/snapshots/v2"), dir)
	}
}

func TestModelScopeResumesAndChecksHashes(t *testing.T) {
	hub := newModelScope(t, modelFiles())
	hub.onGet(weightsFile, maxAttempts, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(strings.Repeat("x", 1000))) })
	_, err := hub.resolve()
	assertOneLine(t, err, "check MODELSCOPE_ENDPOINT")
	assert.NoDirExists(t, hub.modelScopePath("models/acme--tiny/snapshots"), "its client would take any file for a whole model")

	hub.takeRequests("")
	hub.onGet(weightsFile, 1, func(w http.ResponseWriter, _ *http.Request) { sendPart(w, modelFiles()[weightsFile], 300) })
	hub.mustResolve(modelFiles())
	assert.Equal(t, []string{"GET " + weightsFile, "GET " + weightsFile + " bytes=300-"}, hub.takeRequests(""))
}

func TestModelScopeChecksTheConfigBeforeTheWeights(t *testing.T) {
	hub := newModelScope(t, modelFiles())
	opts := hub.options()
	opts.BeforeWeights = func(_ context.Context, dir string) error {
		config, _ := os.ReadFile(filepath.Join(dir, configFile))
		return errors.New("refused " + string(config))
	}
	_, err := Resolve(t.Context(), testRepo, opts)
	require.EqualError(t, err, `refused {"model_type":"llama"}`)
	assert.Empty(t, hub.takeRequests("GET "+weightsFile))
}

func TestModelScopeNeverMixesTwoVersions(t *testing.T) {
	hub := newModelScope(t, modelFiles())
	hub.mustResolve(modelFiles())
	next := map[string]string{
		configFile: `{"model_type":"qwen3"}`, tokenizerFile: `{"other":{}}`,
		indexFile: `{"weight_map":{"w":"a.safetensors"}}`, "a.safetensors": strings.Repeat("9876543210", 100),
	}
	hub.files = next
	hub.onGet("a.safetensors", 1, http.NotFound)
	hub.mustResolve(modelFiles())
	hub.part = TokenizerOnly
	hub.mustResolve(modelFiles())
	hub.part = ModelOnly
	hub.mustResolve(next)
	assert.NoDirExists(t, hub.modelScopePath("models/acme--tiny/.belay/master/replaced"))
}

func TestModelScopeLosesNoEdit(t *testing.T) {
	hub := newModelScope(t, modelFiles())
	const edit = `{"model_type":"LLAMA"}`
	dir := hub.mustResolve(modelFiles())
	writeFiles(t, dir, map[string]string{configFile: edit, "generation_config.json": "{}"})
	require.NoError(t, os.Chtimes(filepath.Join(dir, configFile), time.Time{}, time.Now().Add(time.Hour)))
	want := modelFiles()
	want["generation_config.json"] = "{}"
	hub.mustResolve(want)
	kept, _ := filepath.Glob(hub.modelScopePath("models/acme--tiny/.belay/master/replaced/*", configFile))
	require.Len(t, kept, 1)
	data, _ := os.ReadFile(kept[0])
	assert.Equal(t, edit, string(data))
	assert.Contains(t, hub.log.String(), kept[0])
}

func TestModelScopeDownloadsOnceForManyProcesses(t *testing.T) {
	hub := newModelScope(t, modelFiles())
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			_, err := Pull(t.Context(), testRepo, hub.options())
			assert.NoError(t, err)
		})
	}
	group.Wait()
	assert.Len(t, hub.takeRequests("GET "+weightsFile), 1)
	hub.mustResolve(modelFiles())
}

func TestModelScopeGetsOnlyItsOwnTokenAndStorageGetsNone(t *testing.T) {
	storage := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Empty(t, r.Header.Get("Authorization")+r.Header.Get("Cookie"))
		_, _ = w.Write([]byte(modelFiles()[weightsFile]))
	}))
	defer storage.Close()
	for token, want := range map[string]string{"": "|", "ms": "Bearer ms|m_session_id=ms"} {
		hub := newModelScope(t, modelFiles())
		hub.env["HF_TOKEN"], hub.env["MODELSCOPE_API_TOKEN"] = "hf", token
		hub.onGet(weightsFile, 1, func(w http.ResponseWriter, r *http.Request) {
			assert.Equal(t, want, r.Header.Get("Authorization")+"|"+r.Header.Get("Cookie"))
			http.Redirect(w, r, storage.URL, http.StatusFound)
		})
		hub.mustResolve(modelFiles())
	}
}

func TestModelScopeFailuresNameTheirCause(t *testing.T) {
	for answer, want := range map[string]string{
		"":                                  "set MODELSCOPE_API_TOKEN",
		"<html>":                            "it is not ModelScope",
		`{"Message":"no such","Data":null}`: `says "no such"`,
		`{"Data":{"Files":[{"Path":"config.json","Sha256":"../x"}]}}`: "without its SHA-256",
		`{"Data":{"Files":[{"Path":"a.gguf"}]}}`:                      "tiny:a.gguf",
		`{"Data":{"Files":[` + strings.Repeat("{},", 2999) + `{}]}}`:  "more files than",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if answer == "" {
				w.WriteHeader(http.StatusNotFound)
			}
			_, _ = w.Write([]byte(answer))
		}))
		hub := newModelScope(t, nil)
		hub.env["MODELSCOPE_ENDPOINT"] = server.URL
		_, err := hub.resolve()
		assertOneLine(t, err, want)
		server.Close()
	}
}

func TestEnvironmentFollowsModelScope(t *testing.T) {
	for domain, want := range map[string]string{"": "https://modelscope.cn", "mirror.example": "https://mirror.example"} {
		vars := map[string]string{"HOME": "/h", "MODELSCOPE_DOMAIN": domain, "HF_ENDPOINT": "unread"}
		env, err := readEnvironment(ModelScope, func(key string) string { return vars[key] })
		require.NoError(t, err)
		assert.Equal(t, want, env.endpoint.String())
		assert.Equal(t, "/h/.cache/modelscope", env.cacheDir)
	}
}

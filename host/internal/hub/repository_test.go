package hub

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func shardedFiles(second string) map[string]string {
	files := modelFiles()
	delete(files, weightsFile)
	files[indexFile] = fmt.Sprintf(`{"weight_map":{"a":"1.safetensors","b":%q,"c":"1.safetensors"}}`, second)
	files["1.safetensors"], files[second] = "the first shard", "the second shard"
	return files
}

func without(files map[string]string, name string) map[string]string {
	delete(files, name)
	return files
}

func TestDownloadUsesTheStandardCacheLayout(t *testing.T) {
	files := modelFiles()
	files["README.md"], files["pytorch_model.bin"] = "unread", "unread"
	hub := newMockHub(t, files)

	dir := hub.mustResolve(modelFiles())
	assert.Equal(t, hub.cachePath("snapshots", commitA), dir)
	const emptyGitBlob = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
	target, err := os.Readlink(filepath.Join(dir, "chat_template.jinja"))
	require.NoError(t, err)
	assert.Equal(t, "../../blobs/"+emptyGitBlob, target)
	ref, err := os.ReadFile(hub.cachePath("refs/main"))
	require.NoError(t, err)
	assert.Equal(t, commitA, string(ref))
	assert.FileExists(t, hub.cachePath(".no_exist", commitA, "generation_config.json"))
	assert.FileExists(t, hub.cachePath("../.locks/models--acme--tiny", emptyGitBlob+".lock"))
}

func TestShardsComeFromTheIndex(t *testing.T) {
	files := shardedFiles("sub/2.safetensors")
	files["unlisted.safetensors"] = "unread"
	newMockHub(t, files).mustResolve(shardedFiles("sub/2.safetensors"))
}

func TestCachedModelCostsAtMostOneRequest(t *testing.T) {
	for name, tc := range map[string]struct {
		revision, offline string
		want              []string
	}{
		"branch":       {revision: "main", want: []string{"HEAD config.json"}},
		"pull request": {revision: "refs/pr/7", want: []string{"HEAD config.json"}},
		"commit":       {revision: commitA},
		"offline":      {revision: "main", offline: "1"},
	} {
		t.Run(name, func(t *testing.T) {
			hub := newMockHub(t, shardedFiles("2.safetensors"))
			opts := hub.options()
			opts.Revision = tc.revision
			first, err := Resolve(t.Context(), testRepo, opts)
			require.NoError(t, err)
			hub.takeRequests("")

			hub.env["HF_HUB_OFFLINE"] = tc.offline
			second, err := Resolve(t.Context(), testRepo, opts)
			require.NoError(t, err)
			assert.Equal(t, first, second)
			assert.Equal(t, tc.want, hub.takeRequests(""))
		})
	}
}

func TestNewCommitDownloadsOnlyWhatChanged(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	hub.mustResolve(modelFiles())
	hub.takeRequests("")
	want := modelFiles()
	want[configFile] = "{}"
	hub.push(want)

	assert.Equal(t, hub.cachePath("snapshots", commitB), hub.mustResolve(want))
	assert.Equal(t, []string{"GET config.json"}, hub.takeRequests("GET"))
}

func TestSnapshotFromAnotherProgramIsFilledIn(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	for name, content := range without(modelFiles(), "tokenizer_config.json") {
		require.NoError(t, writeFile(hub.cachePath("snapshots", commitA, name), content))
	}
	require.NoError(t, writeFile(hub.cachePath("refs/main"), commitA))

	hub.mustResolve(modelFiles())
	assert.Equal(t, []string{"GET tokenizer_config.json"}, hub.takeRequests("GET"))
}

func TestCacheServesWhenTheHubDoesNot(t *testing.T) {
	for name, fail := range map[string]func(*mockHub){
		"down":   func(hub *mockHub) { hub.server.Close() },
		"busy":   func(hub *mockHub) { hub.setIntercept(answerStatus(http.StatusServiceUnavailable, "")) },
		"denied": func(hub *mockHub) { hub.setIntercept(answerStatus(http.StatusUnauthorized, "")) },
		"silent": func(hub *mockHub) {
			hub.timing.check = 10 * time.Millisecond
			hub.setIntercept(func(_ http.ResponseWriter, r *http.Request) bool { <-r.Context().Done(); return true })
		},
		"update fails": func(hub *mockHub) {
			hub.push(map[string]string{weightsFile: "new"})
			hub.onGet(weightsFile, 100, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			hub := newMockHub(t, modelFiles())
			dir := hub.mustResolve(modelFiles())
			fail(hub)
			assert.Equal(t, dir, hub.mustResolve(modelFiles()))
			assert.Contains(t, hub.log.String(), "using the cached model")
		})
	}
}

func TestOutageIsErrUnavailable(t *testing.T) {
	for _, status := range []int{0, http.StatusTooManyRequests, http.StatusInternalServerError} {
		t.Run(strconv.Itoa(status), func(t *testing.T) {
			hub := newMockHub(t, modelFiles())
			if status == 0 {
				hub.server.Close()
			}
			hub.setIntercept(answerStatus(status, ""))
			_, err := hub.resolve()
			require.ErrorIs(t, err, ErrUnavailable)
			assertOneLine(t, err, testRepo)
			assert.Equal(t, maxAttempts-1, strings.Count(hub.log.String(), "trying again"))
		})
	}
}

func TestUnusableRepositoryGetsOneClearLine(t *testing.T) {
	ggufListing := func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != "/api/models/acme/tiny/revision/main" {
			return false
		}
		_, _ = w.Write([]byte(`{"siblings":[{"rfilename":"README.md"},{"rfilename":"q4.gguf"}]}`))
		return true
	}
	withHeader := func(key, value string) interceptor {
		return func(w http.ResponseWriter, _ *http.Request) bool { w.Header().Set(key, value); return false }
	}
	for name, tc := range map[string]struct {
		files     map[string]string
		intercept interceptor
		want      string
	}{
		"unknown":           {nil, answerStatus(http.StatusUnauthorized, "RepoNotFound"), "check the name, or set HF_TOKEN"},
		"unknown to mirror": {nil, nil, "check the name, or set HF_TOKEN"},
		"gated":             {nil, answerStatus(http.StatusForbidden, "GatedRepo"), "is gated; ask for access"},
		"no such revision":  {nil, answerStatus(http.StatusNotFound, "RevisionNotFound"), `no revision "main"`},
		"no config":         {nil, answerStatus(http.StatusNotFound, "EntryNotFound"), "has no config.json"},
		"gguf":              {nil, ggufListing, "as in acme/tiny:q4.gguf"},
		"pytorch":           {map[string]string{configFile: "{}", "pytorch_model.bin": "x"}, nil, "only pytorch_model.bin"},
		"no weights":        {without(modelFiles(), weightsFile), nil, "neither model.safetensors nor"},
		"no tokenizer":      {without(modelFiles(), tokenizerFile), nil, "has no tokenizer.json"},
		"missing shard":     {without(shardedFiles("2.safetensors"), "2.safetensors"), nil, "has no 2.safetensors"},
		"malformed index":   {map[string]string{configFile: "{}", indexFile: "{"}, nil, "is malformed"},
		"empty index":       {map[string]string{configFile: "{}", indexFile: "{}"}, nil, "names no weights"},
		"escaping shard":    {shardedFiles("../../2.safetensors"), nil, "not a safetensors file inside"},
		"absolute shard":    {shardedFiles("/2.safetensors"), nil, "not a safetensors file inside"},
		"escaping hash":     {modelFiles(), withHeader("ETag", `"../x"`), "not a model hub"},
		"escaping commit":   {modelFiles(), withHeader("X-Repo-Commit", "../x"), "not a model hub"},
	} {
		t.Run(name, func(t *testing.T) {
			hub := newMockHub(t, tc.files)
			hub.setIntercept(tc.intercept)
			_, err := hub.resolve()
			assertOneLine(t, err, tc.want)
			assert.NotErrorIs(t, err, ErrUnavailable)
			assert.NotContains(t, strings.Join(hub.takeRequests("GET"), ",")+",", ".safetensors,", "no weights are downloaded in vain")
		})
	}
}

func TestGGUFRepositoryIsRecognisedByNameWithoutAListing(t *testing.T) {
	_, err := Resolve(t.Context(), "acme/tiny-GGUF", newMockHub(t, nil).options())
	assertOneLine(t, err, "named as GGUF")
}

func TestUnwritableCacheNamesTheSetting(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	require.NoError(t, writeFile(hub.cachePath(), "a file in the way"))
	_, err := hub.resolve()
	assertOneLine(t, err, "set HF_HOME")
}

// The hub redirects small files within its own host, and large ones to storage.
func TestTokenStaysWithTheHubAcrossRedirects(t *testing.T) {
	weights := modelFiles()[weightsFile]
	var downloads atomic.Int32
	storage := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		downloads.Add(1)
		assert.Empty(t, r.Header.Get("Authorization"))
		_, _ = w.Write([]byte(weights))
	}))
	defer storage.Close()
	hub := newMockHub(t, modelFiles())
	hub.env["HF_TOKEN"] = "secret"
	hub.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
		assert.Equal(t, "Bearer secret", r.Header.Get("Authorization"))
		switch {
		case strings.HasSuffix(r.URL.Path, weightsFile):
			w.Header().Set("X-Linked-Etag", w.Header().Get("ETag"))
			w.Header().Set("X-Linked-Size", strconv.Itoa(len(weights)))
			w.Header().Set("ETag", `"of the redirect"`)
			http.Redirect(w, r, storage.URL, http.StatusFound)
		case !strings.HasPrefix(r.URL.Path, "/moved"):
			http.Redirect(w, r, "/moved"+r.URL.Path, http.StatusTemporaryRedirect)
		default:
			w.Header().Del("X-Repo-Commit")
			return false
		}
		return true
	})

	hub.mustResolve(modelFiles())
	assert.EqualValues(t, 1, downloads.Load())
}

func TestARefusalComesBeforeAnyWeights(t *testing.T) {
	for _, files := range []map[string]string{modelFiles(), shardedFiles("2.safetensors")} {
		hub := newMockHub(t, files)
		opts, refusal := hub.options(), errors.New("unsupported")
		opts.BeforeWeights = func(_ context.Context, dir string) error {
			assert.FileExists(t, filepath.Join(dir, configFile))
			assert.FileExists(t, filepath.Join(dir, tokenizerFile))
			return refusal
		}
		for range 2 {
			_, err := Resolve(t.Context(), testRepo, opts)
			assert.Equal(t, refusal, err)
			assert.NotContains(t, strings.Join(hub.takeRequests("GET"), ",")+",", ".safetensors,")
		}
		hub.mustResolve(files)
	}
}

func TestAFileAbove50GBIsRefusedByNameBeforeAnyWeights(t *testing.T) {
	hub := newMockHub(t, shardedFiles("2.safetensors"))
	hub.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, "/2.safetensors") {
			w.Header().Set("X-Linked-Size", "50000000001")
		}
		return false
	})
	_, err := hub.resolve()
	assertOneLine(t, err, "2.safetensors of acme/tiny has 50.0 GB")
	assert.ErrorContains(t, err, "hf download acme/tiny")
	assert.Empty(t, hub.takeRequests("GET 1.safetensors"))
}

const toolTemplate = "additional_chat_templates/tool_use.jinja"

func TestNamedTemplatesAreFetched(t *testing.T) {
	want := modelFiles()
	want[toolTemplate], want["additional_chat_templates/rag.jinja"] = "tools", "documents"
	hub := newMockHub(t, want)
	hub.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
		if listing(r) == "" {
			assert.NotContains(t, r.URL.Path, "unwanted")
			return false
		}
		_, _ = fmt.Fprintf(w, `{"siblings":[{"rfilename":%q},{"rfilename":"additional_chat_templates/rag.jinja"},
			{"rfilename":"additional_chat_templates/unwanted.md"},{"rfilename":"additional_chat_templates/../../unwanted.jinja"}]}`, toolTemplate)
		return true
	})
	hub.mustResolve(want)
}

// The mock has no list of files, as some mirrors have none.
func TestACacheThatWasFilledWithoutTheToolTemplateGainsIt(t *testing.T) {
	want := modelFiles()
	want[toolTemplate] = "tools"
	for _, revision := range []string{"main", commitA} {
		hub := newMockHub(t, want)
		dir := hub.mustResolve(want)
		require.NoError(t, os.RemoveAll(filepath.Join(dir, templatesDir)))

		opts := hub.options()
		opts.Revision = revision
		_, err := Resolve(t.Context(), testRepo, opts)
		require.NoError(t, err)
		assert.FileExists(t, filepath.Join(dir, toolTemplate))
	}
}

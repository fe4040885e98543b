package hub

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	testRepo = "acme/tiny"
	commitA  = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
	commitB  = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
)

// interceptor reports whether it has answered a request itself.
type interceptor func(w http.ResponseWriter, r *http.Request) bool

// mockHub serves one repository, to a cache of its own.
type mockHub struct {
	t      *testing.T
	server *httptest.Server
	env    map[string]string
	timing timing
	log    bytes.Buffer
	part   Part

	mu        sync.Mutex
	commit    string
	files     map[string]string
	intercept interceptor
	requests  []string // "METHOD file", then the Range if there is one
}

func modelFiles() map[string]string {
	return map[string]string{
		configFile:              `{"model_type":"llama"}`,
		tokenizerFile:           `{"model":{}}`,
		"tokenizer_config.json": `{"eos_token":"</s>"}`,
		"chat_template.jinja":   "",
		weightsFile:             strings.Repeat("0123456789", 100),
	}
}

func newMockHub(t *testing.T, files map[string]string) *mockHub {
	m := &mockHub{t: t, commit: commitA, files: files}
	m.timing = timing{check: time.Minute, stall: time.Minute, backoff: time.Millisecond}
	m.server = httptest.NewServer(m)
	t.Cleanup(m.server.Close)
	m.env = map[string]string{"HF_ENDPOINT": m.server.URL, "HF_HUB_CACHE": t.TempDir()}
	return m
}

func (m *mockHub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, rest, _ := strings.Cut(r.URL.EscapedPath(), "/resolve/")
	_, name, _ := strings.Cut(rest, "/")
	m.mu.Lock()
	m.requests = append(m.requests, strings.TrimSpace(cmp.Or(listing(r), r.Method)+" "+name+" "+r.Header.Get("Range")))
	content, ok := m.files[name]
	commit, intercept := m.commit, m.intercept
	m.mu.Unlock()

	if ok {
		w.Header().Set("X-Repo-Commit", commit)
		w.Header().Set("ETag", strconv.Quote(hashOf(name, content)))
	}
	switch {
	case intercept != nil && intercept(w, r):
	case ok:
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
	default:
		http.NotFound(w, r)
	}
}

// listing returns "LIST" for a request for the repository's list of files.
func listing(r *http.Request) string {
	if strings.HasPrefix(r.URL.Path, "/api/") {
		return "LIST"
	}
	return ""
}

func hashOf(name, content string) string {
	if strings.HasSuffix(name, ".safetensors") {
		return fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(content), content)))
}

func (m *mockHub) setIntercept(intercept interceptor) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.intercept = intercept
}

// onGet hands the first n downloads of a file to answer.
func (m *mockHub) onGet(name string, n int, answer http.HandlerFunc) {
	m.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
		m.mu.Lock()
		mine := r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, "/"+name) && n > 0
		if mine {
			n--
		}
		m.mu.Unlock()
		if mine {
			answer(w, r)
		}
		return mine
	})
}

// push publishes commitB with some files changed.
func (m *mockHub) push(changed map[string]string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commit = commitB
	maps.Copy(m.files, changed)
}

// takeRequests returns the requests with a prefix, and forgets them all.
func (m *mockHub) takeRequests(prefix string) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var taken []string
	for _, request := range m.requests {
		if strings.HasPrefix(request, prefix) {
			taken = append(taken, request)
		}
	}
	m.requests = nil
	return taken
}

func (m *mockHub) options() Options {
	return Options{Part: m.part, Getenv: func(key string) string { return m.env[key] }}
}

func (m *mockHub) resolve() (string, error) {
	opts := m.options()
	opts.Logger = slog.New(slog.NewTextHandler(&m.log, nil))
	return resolve(m.t.Context(), testRepo, opts, m.timing)
}

// mustResolve checks that the result holds exactly the files of want.
func (m *mockHub) mustResolve(want map[string]string) string {
	m.t.Helper()
	dir, err := m.resolve()
	require.NoError(m.t, err)
	got := map[string]string{}
	require.NoError(m.t, filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		got[strings.TrimPrefix(path, dir+"/")] = string(data)
		return err
	}))
	assert.Equal(m.t, want, got)
	return dir
}

func (m *mockHub) cachePath(elements ...string) string {
	return filepath.Join(m.env["HF_HUB_CACHE"], "models--acme--tiny", filepath.Join(elements...))
}

func answerStatus(status int, code string) interceptor {
	return func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("X-Error-Code", code)
		w.WriteHeader(status)
		return true
	}
}

// sendPart announces all of content but sends only its first n bytes.
func sendPart(w http.ResponseWriter, content string, n int) {
	w.Header().Set("Content-Length", strconv.Itoa(len(content)))
	_, _ = w.Write([]byte(content[:n]))
	_ = http.NewResponseController(w).Flush()
}

func assertOneLine(t *testing.T, err error, want string) {
	t.Helper()
	require.ErrorContains(t, err, want)
	assert.NotContains(t, err.Error(), "\n")
}

package hub

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDownloadSurvivesOneBadAnswer(t *testing.T) {
	weights := modelFiles()[weightsFile]
	send := func(body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(body)) }
	}
	status := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
	}
	const whole, rest = "GET model.safetensors", "GET model.safetensors bytes=400-"
	for name, tc := range map[string]struct {
		partial string // left by an earlier run
		first   http.HandlerFunc
		want    []string
	}{
		"dropped":        {"", func(w http.ResponseWriter, _ *http.Request) { sendPart(w, weights, 400) }, []string{whole, rest}},
		"short":          {"", send(weights[:400]), []string{whole, rest}},
		"long":           {"", send(weights + "more"), []string{whole, whole}},
		"corrupt":        {"", send("x" + weights[1:]), []string{whole, whole}},
		"busy":           {"", status(http.StatusServiceUnavailable), []string{whole, whole}},
		"resumed":        {weights[:400], nil, []string{rest}},
		"range ignored":  {weights[:400], send(weights), []string{rest}},
		"range refused":  {weights[:400], status(http.StatusRequestedRangeNotSatisfiable), []string{rest, whole}},
		"wrong range":    {weights[:400], status(http.StatusPartialContent), []string{rest, whole}},
		"corrupt start":  {strings.Repeat("x", 400), nil, []string{rest, whole}},
		"all but rename": {weights, nil, nil},
	} {
		t.Run(name, func(t *testing.T) {
			hub := newMockHub(t, modelFiles())
			partial := hub.cachePath("blobs", hashOf(weightsFile, weights)+".incomplete")
			require.NoError(t, writeFile(partial, tc.partial))
			if tc.first != nil {
				hub.onGet(weightsFile, 1, tc.first)
			}
			hub.mustResolve(modelFiles())
			assert.Equal(t, tc.want, hub.takeRequests(whole))
			assert.NoFileExists(t, partial)
		})
	}
}

func TestStalledDownloadIsResumed(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	hub.timing.stall = 300 * time.Millisecond
	hub.onGet(weightsFile, 1, func(w http.ResponseWriter, r *http.Request) {
		sendPart(w, modelFiles()[weightsFile], 400)
		<-r.Context().Done()
	})
	hub.mustResolve(modelFiles())
	assert.Contains(t, hub.log.String(), "no data for 300ms")
}

func TestDownloadThatAdvancesOutlastsTheRetryLimit(t *testing.T) {
	weights := modelFiles()[weightsFile]
	hub := newMockHub(t, modelFiles())
	hub.onGet(weightsFile, 2*maxAttempts, func(w http.ResponseWriter, r *http.Request) {
		var start int
		_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &start)
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", start, start+99, len(weights)))
		w.WriteHeader(http.StatusPartialContent)
		_, _ = w.Write([]byte(weights[start : start+100]))
	})
	hub.mustResolve(modelFiles())
	assert.Len(t, hub.takeRequests("GET "+weightsFile), 2*maxAttempts+1)
}

func TestFailedDownloadNeverLooksComplete(t *testing.T) {
	files := shardedFiles("2.safetensors")
	for name, content := range files {
		if content == "" {
			continue
		}
		for fault, tc := range map[string]struct{ body, want string }{
			"cut":     {content[:2], "ended after 2 of"},
			"corrupt": {"x" + content[1:], "its hash is"},
		} {
			t.Run(name+" "+fault, func(t *testing.T) {
				hub := newMockHub(t, files)
				require.NoError(t, writeFile(hub.cachePath("refs/main"), commitA))
				hub.onGet(name, 100, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(tc.body)) })
				_, err := hub.resolve()
				assertOneLine(t, err, tc.want)
				assert.NoFileExists(t, hub.cachePath("blobs", hashOf(name, content)))

				hub.env["HF_HUB_OFFLINE"] = "1"
				_, err = hub.resolve()
				assertOneLine(t, err, "not fully in the cache")

				hub.env["HF_HUB_OFFLINE"] = ""
				hub.setIntercept(nil)
				hub.mustResolve(files)
			})
		}
	}
}

func TestCancelledDownloadIsNotAnOutage(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	hub.onGet(weightsFile, 1, func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	})
	_, err := Resolve(ctx, testRepo, hub.options())
	require.ErrorIs(t, err, context.Canceled)
	assert.NotErrorIs(t, err, ErrUnavailable)
	hub.mustResolve(modelFiles())
}

// Each call opens the lock file itself, so calls contend as processes do.
func TestConcurrentResolvesDownloadOnce(t *testing.T) {
	hub := newMockHub(t, modelFiles())
	var group sync.WaitGroup
	for range 6 {
		group.Go(func() {
			_, err := Resolve(t.Context(), testRepo, hub.options())
			assert.NoError(t, err)
		})
	}
	group.Wait()
	assert.Len(t, hub.takeRequests("GET "+weightsFile), 1)
	hub.mustResolve(modelFiles())
}

func TestProgressOffATerminalIsAFewPlainLines(t *testing.T) {
	files := modelFiles()
	files[weightsFile] = strings.Repeat("w", 2_000_000)
	var out strings.Builder
	opts := newMockHub(t, files).options()
	opts.Progress = &out
	_, err := Resolve(t.Context(), testRepo, opts)
	require.NoError(t, err)

	lines := strings.Split(strings.TrimSpace(out.String()), "\n")
	require.Len(t, lines, 5)
	assert.Equal(t, "Downloading acme/tiny model.safetensors: 100% of 2.0 MB", lines[4])
}

func TestProgressBarsCloseAfterAFailure(t *testing.T) {
	var out strings.Builder
	progress := newProgress(&out, testRepo)
	done := progress.addBar(remoteFile{name: "1.safetensors", size: 10})
	failed := progress.addBar(remoteFile{name: "2.safetensors", size: 10})
	done.SetCurrent(10)
	failed.SetCurrent(3)
	progress.close()
	assert.True(t, done.Completed())
	assert.True(t, failed.Aborted())
}

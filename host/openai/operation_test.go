package openai_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func await(t *testing.T, s *apitest.Server, condition func(host.Stats) bool) {
	t.Helper()
	require.Eventually(t, func() bool { return condition(s.Engine.Stats()) }, 30*time.Second, time.Millisecond)
}

func idle(s host.Stats) bool { return s.Running == 0 && s.Waiting == 0 && s.KVUsage == 0 }

// begin sends a request in the background, and returns a function that hangs up.
func begin(t *testing.T, s *apitest.Server, body string) (leave func()) {
	ctx, cancel := context.WithCancel(t.Context())
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL+textRoute, strings.NewReader(body))
	require.NoError(t, err)
	var client sync.WaitGroup
	client.Go(func() {
		if response, err := s.Client().Do(request); err == nil {
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
		}
	})
	return func() { cancel(); client.Wait() }
}

func TestAClientThatLeavesFreesItsBlocks(t *testing.T) {
	t.Parallel()
	// Left alone, each of these requests would run for over a minute.
	s := apitest.Start(t, apitest.Options{
		Script: scripted.Script{StepTime: 5 * time.Millisecond},
		Engine: host.Config{MaxModelLen: 32768, MaxNumSeqs: 2, MaxNumBatchedTokens: 2, MaxWaiting: 2},
	})
	for _, stream := range []bool{false, true} {
		request := func(prompt string) string {
			return fmt.Sprintf(`{"prompt":%s,"n":2,"ignore_eos":true,"max_tokens":16000,"stream":%t}`, prompt, stream)
		}
		before := s.Engine.Stats().OutputTokens
		decoding := begin(t, s, request("[5]"))
		await(t, s, func(s host.Stats) bool { return s.Running == 2 && s.OutputTokens > before })
		queued := begin(t, s, request("[6]"))
		await(t, s, func(s host.Stats) bool { return s.Waiting == 2 })

		full := s.Do(t, http.MethodPost, textRoute, request("[7]"))
		assert.Equal(t, http.StatusTooManyRequests, full.Status)
		assert.Equal(t, "1", full.Header.Get("Retry-After"))

		queued()
		await(t, s, func(s host.Stats) bool { return s.Waiting == 0 })
		decoding()
		await(t, s, idle)

		prefilling := begin(t, s, request(repeated("8", 16000)))
		await(t, s, func(s host.Stats) bool { return s.Running > 0 })
		prefilling()
		await(t, s, idle)
	}
	assert.Eventually(t, func() bool { return scrape(t, s)[`vllm:request_success_total{finished_reason="abort"}`] == 12 }, 30*time.Second, time.Millisecond)
}

// stalledWriter is a client that has stopped reading.
type stalledWriter struct {
	*httptest.ResponseRecorder
	resume chan struct{}
}

func (w stalledWriter) Write(p []byte) (int, error) {
	<-w.resume
	return w.ResponseRecorder.Write(p)
}

func TestAStalledReaderDelaysNobodyAndPreemptionChangesNothing(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{NumBlocks: 4}})
	stalled := stalledWriter{httptest.NewRecorder(), make(chan struct{})}
	var serving sync.WaitGroup
	serving.Go(func() {
		s.Config.Handler.ServeHTTP(stalled, httptest.NewRequest(http.MethodPost, textRoute, strings.NewReader(`{"prompt":"a","max_tokens":50,"stream":true}`)))
	})
	await(t, s, func(s host.Stats) bool { return s.OutputTokens == 50 && idle(s) })

	prompts := []string{repeated("5", 10), repeated("6", 10), repeated("7", 10)}
	together := s.Post(t, textRoute, `{"seed":31,"max_tokens":50,"prompt":[`+strings.Join(prompts, ",")+`]}`).Get("choices.#.text").Array()
	for i, prompt := range prompts {
		assert.Equal(t, s.Post(t, textRoute, `{"seed":31,"max_tokens":50,"prompt":`+prompt+`}`).Get("choices.0.text").Str, together[i].Str)
	}
	assert.Positive(t, scrape(t, s)["vllm:num_preemptions_total"])

	close(stalled.resume)
	serving.Wait()
	assert.Equal(t, 51, strings.Count(stalled.Body.String(), "data: "))
}

func TestAStreamOutlivesAPluginAndHealthFailsWithTheEngine(t *testing.T) {
	t.Parallel()
	broken := filepath.Join(t.TempDir(), "broken")
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{StepTime: 2 * time.Millisecond, Broken: broken}})
	const body = `{"prompt":"a","seed":1,"max_tokens":60}`

	response, err := s.Client().Post(s.URL+textRoute, "application/json", strings.NewReader(`{"stream":true,`+body[1:]))
	require.NoError(t, err)
	await(t, s, func(s host.Stats) bool { return s.OutputTokens > 0 })
	process, err := os.FindProcess(s.Engine.Stats().PluginPID)
	require.NoError(t, err)
	require.NoError(t, process.Kill())
	events, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	assert.Equal(t, 60, strings.Count(string(events), `"text":`))
	assert.NotContains(t, string(events), `"error"`)
	s.Post(t, textRoute, body)
	assert.EqualValues(t, 1, scrape(t, s)["belay_plugin_restarts_total"])
	assert.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, "/health", "").Status)

	require.NoError(t, os.WriteFile(broken, nil, 0o600))
	assert.GreaterOrEqual(t, s.Stream(t, textRoute, body).Get("0.error.code").Int(), int64(500))
	<-s.Engine.Done()
	assert.Equal(t, http.StatusServiceUnavailable, s.Do(t, http.MethodGet, "/health", "").Status)
	assert.Equal(t, http.StatusServiceUnavailable, s.Do(t, http.MethodPost, textRoute, body).Status)
}

func TestAHungStepDelaysNoProbeAndSendsNoEarlyChunk(t *testing.T) {
	t.Parallel()
	once := filepath.Join(t.TempDir(), "once")
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Hang}, Once: once}})
	response, err := s.Client().Post(s.URL+chatRoute, "application/json", strings.NewReader(`{`+hi+`,"seed":1,"stream":true}`))
	require.NoError(t, err)
	require.Eventually(t, func() bool { _, err := os.Stat(once); return err == nil }, 30*time.Second, time.Millisecond)

	assert.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, "/health", "").Status)
	assert.EqualValues(t, 1, scrape(t, s)["vllm:num_requests_running"])

	require.NoError(t, s.Engine.Close())
	events, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	assert.Equal(t, `data: {"error":{"code":503,"message":"the engine is closed","param":null,"type":"ServiceUnavailableError"}}`+"\n\ndata: [DONE]\n\n", string(events))
}

func TestTimeoutsSpareLiveStreamsAndIdleConnections(t *testing.T) {
	t.Parallel()
	defaults := openai.NewServer(nil, nil)
	assert.Greater(t, defaults.IdleTimeout, 95*time.Second)
	assert.Positive(t, defaults.ReadHeaderTimeout)
	assert.Positive(t, defaults.ReadTimeout)
	assert.Zero(t, defaults.WriteTimeout)

	const timeout = 300 * time.Millisecond
	var connections atomic.Int32
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{StepTime: timeout / 4}, Tune: func(s *httptest.Server) {
		server := s.Config
		server.ReadHeaderTimeout, server.ReadTimeout = timeout, timeout
		server.ConnState = func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				connections.Add(1)
			}
		}
	}})
	assert.EqualValues(t, 6, s.Stream(t, textRoute, `{"prompt":"a","max_tokens":6}`).Get("#.choices|#").Int())

	// While the first connection idles past the timeouts, a body that never comes is given up.
	slow, err := net.Dial("tcp", s.Listener.Addr().String())
	require.NoError(t, err)
	_, err = io.WriteString(slow, "POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n{")
	require.NoError(t, err)
	answer, err := io.ReadAll(slow)
	require.NoError(t, err)
	require.NoError(t, slow.Close())
	assert.Contains(t, string(answer), "408 Request Timeout")

	s.Post(t, textRoute, `{"prompt":"a","max_tokens":1}`)
	assert.EqualValues(t, 2, connections.Load())
}

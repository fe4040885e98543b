package openai_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// awaitMemory waits until the memory that requests hold meets a condition.
func awaitMemory(t *testing.T, s *apitest.Server, condition func(bytes float64) bool) {
	t.Helper()
	require.Eventually(t, func() bool { return condition(scrape(t, s)["belay_request_memory_bytes"]) }, 30*time.Second, 5*time.Millisecond)
}

func none(bytes float64) bool { return bytes == 0 }

func padded(fields string, bytes int) string {
	return `{` + fields + `,"padding":"` + strings.Repeat("a", bytes) + `"}`
}

func TestProductsOfLimitsAreRefusedByName(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{MaxModelLen: 4096, ChatTemplate: apitest.AgentTemplate}})
	tool := func(parameters string) string {
		return hi + `,"tools":[{"type":"function","function":{"name":"f","parameters":` + parameters + `}}]`
	}
	call := `{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":"{\"a\":` + repeated("0", 200_000) + `}"}}]}`
	for _, c := range []struct{ route, fields, param, want string }{
		{textRoute, `"prompt":` + repeated(repeated("5", 500), 8) + `,"n":128,"echo":true,"logprobs":20,"prompt_logprobs":20`, "", "limit of 256 MiB"},
		{chatRoute, hi + `,"n":128,"logprobs":true,"top_logprobs":20,"ignore_eos":true,"max_tokens":4000`, "", "limit of 256 MiB"},
		{chatRoute, tool(`{"anyOf":` + repeated("{}", 300_000) + `}`), "", "limit of 500000 JSON values"},
		{chatRoute, `"messages":` + repeated(call, 3), "messages[2].tool_calls[0].function.arguments", "limit of 500000 JSON values"},
		{chatRoute, tool(`{"title":"`+strings.Repeat("a", 1<<20)+`"}`) + `,"tool_choice":"required"`, "tool_choice", "limit of 1 MiB"},
	} {
		assert.Contains(t, refused(t, s, c.route, "{"+c.fields+"}", c.param), c.want)
	}
	await(t, s, idle)
	awaitMemory(t, s, none)
}

func TestALargeResponseIsWhole(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{MaxModelLen: 512}})
	body := `{"prompt":` + repeated("5", 300) + `,"n":3,"echo":true,"logprobs":5,"max_tokens":1,"seed":1}`
	response := s.Post(t, textRoute, body)
	require.True(t, gjson.Valid(response.Body))
	assert.Equal(t, "application/json", response.Header.Get("Content-Type"))
	assert.JSONEq(t, `[301,301,301]`, response.Get("choices.#.logprobs.top_logprobs.#").Raw)
	assert.JSONEq(t, `[300,300,300]`, response.Get("choices.#.logprobs.text_offset.300").Raw)
	assert.JSONEq(t, response.Get("choices.#.logprobs").Raw, s.Stream(t, textRoute, body).Get("#.choices.0.logprobs").Raw)
}

func TestBodiesInFlightShareOneBudget(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{MaxRequestMemory: 16 << 20}})
	tooLarge := s.Do(t, http.MethodPost, textRoute, padded(`"prompt":"a"`, 3<<20))
	assert.Equal(t, http.StatusRequestEntityTooLarge, tooLarge.Status)
	assert.Contains(t, tooLarge.Body, "half of --max-request-memory")

	// Two bodies stop short of their ends, and hold 10.5 of the 12 MiB that large ones may.
	body := padded(`"prompt":"a"`, 7<<18)
	var uploads []*io.PipeWriter
	var clients sync.WaitGroup
	for range 2 {
		source, upload := io.Pipe()
		uploads = append(uploads, upload)
		clients.Go(func() {
			response := httptest.NewRecorder()
			s.Config.Handler.ServeHTTP(response, httptest.NewRequest(http.MethodPost, textRoute, source))
			assert.Equal(t, http.StatusOK, response.Code)
		})
		_, err := io.WriteString(upload, body)
		require.NoError(t, err)
	}
	awaitMemory(t, s, func(bytes float64) bool { return bytes > 10<<20 })
	busy := s.Do(t, http.MethodPost, textRoute, body)
	assert.Equal(t, http.StatusTooManyRequests, busy.Status)
	assert.Equal(t, "1", busy.Header.Get("Retry-After"))
	assert.Contains(t, busy.Body, "--max-request-memory, which leaves no room for its body")
	s.Post(t, textRoute, `{"prompt":"a"}`)

	for _, upload := range uploads {
		require.NoError(t, upload.Close())
	}
	clients.Wait()
	s.Post(t, textRoute, body)
	awaitMemory(t, s, none)
}

func TestARunningRequestHoldsItsTokensButNotItsBody(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Hang}}})
	leave := begin(t, s, padded(`"prompt":"a","seed":1`, 1<<20))
	defer leave()
	await(t, s, func(s host.Stats) bool { return s.Running == 1 })
	awaitMemory(t, s, func(bytes float64) bool { return bytes > 0 && bytes < 128<<10 })
}

func TestOutputCountsAgainstTheBudgetUntilItIsRead(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024}, API: openai.Config{MaxRequestMemory: 2 << 20},
		Script: scripted.Script{StepTime: time.Millisecond},
	})
	request := func(stream bool) string {
		return fmt.Sprintf(`{"prompt":"a","n":32,"logprobs":20,"max_tokens":1000,"stream":%t}`, stream)
	}
	assert.Contains(t, refused(t, s, textRoute, request(false), ""), "needs more than 1.0 MiB")
	await(t, s, idle)

	before := s.Engine.Stats().OutputTokens
	stalled := stalledWriter{httptest.NewRecorder(), make(chan struct{})}
	var serving sync.WaitGroup
	serving.Go(func() {
		s.Config.Handler.ServeHTTP(stalled, httptest.NewRequest(http.MethodPost, textRoute, strings.NewReader(request(true))))
	})
	await(t, s, func(s host.Stats) bool { return s.OutputTokens > before && idle(s) })
	assert.Less(t, s.Engine.Stats().OutputTokens-before, uint64(32*100), "the samples were aborted")
	awaitMemory(t, s, func(bytes float64) bool { return bytes < 256<<10 })
	close(stalled.resume)
	serving.Wait()
	assert.Regexp(t, `data: \{"error":.*yet to send.*\n\ndata: \[DONE\]\n\n$`, stalled.Body.String())
	awaitMemory(t, s, none)
}

func TestWhatATemplateOrEchoMultipliesIsBounded(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{
		Pieces: []string{strings.Repeat(" ", 256)},
		Engine: host.Config{MaxModelLen: 4096, ChatTemplate: `{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}`},
	})
	deep := func(values int) string {
		return `{` + hi + `,"tool_choice":"none","tools":[{"type":"function","function":{"name":"f","parameters":{"a":` +
			strings.Repeat("[", 118) + repeated("0", values) + strings.Repeat("]", 118) + `}}}]}`
	}
	assert.Contains(t, refused(t, s, chatRoute, deep(40_000), "messages"), "indentation passes the limit of 16 MiB")
	assert.Contains(t, refused(t, s, "/tokenize", deep(11_000), "prompt"), "limit of 5242880 bytes")
	assert.Contains(t, refused(t, s, textRoute, `{"echo":true,"n":128,"prompt":`+repeated(fmt.Sprint(apitest.FirstPiece), 4000)+`}`, "echo"), "limit of 64 MiB")
}

func TestAClientThatLeavesDuringALongStepHoldsNothing(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Hang}}})
	defer begin(t, s, `{"prompt":"a","seed":1}`)()
	await(t, s, func(s host.Stats) bool { return s.Running == 1 })
	leave := begin(t, s, `{"prompt":"a","n":100}`)
	await(t, s, func(s host.Stats) bool { return s.Waiting == 100 })
	leave()
	await(t, s, func(s host.Stats) bool { return s.Waiting == 0 })
}

//go:build stress && linux

package stress

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTenTimesTheSizeCostsAtMostTwelveTimesAsMuch(t *testing.T) {
	s := startServer(t, 0)
	const sentence = "The river rises in the hills, and reaches the sea 212 miles later. "
	properties := func(n int) string {
		return `{"type":"object","properties":{` + joined(n, numbered(`"field%d":{"type":"string","maxLength":9}`)) + `}}`
	}
	for _, c := range []struct {
		name, route string
		usual       int
		// fields returns a request of a size. run differs between calls, and can defeat a cache.
		fields func(size, run int) string
	}{
		{"prompt bytes", textRoute, 20_000, func(n, _ int) string { return `"max_tokens":1,"prompt":` + text(sentence, n) }},
		{"prompts", textRoute, 16, func(n, _ int) string { return `"prompt":` + array(n, each(text(sentence, 400))) }},
		{"messages", chatRoute, 50, func(n, _ int) string {
			return `"max_tokens":1,"messages":` + array(n, each(`{"role":"user","content":`+text(sentence, 300)+`}`))
		}},
		{"items of a response's input", responses, 50, func(n, _ int) string {
			return `"max_output_tokens":1,"input":` + array(n, each(`{"role":"user","content":`+text(sentence, 300)+`}`))
		}},
		{"blocks of a message", messages, 50, func(n, _ int) string {
			return `"max_tokens":1,` + userSays(array(n, each(`{"type":"tool_result","tool_use_id":"1","content":`+text(sentence, 300)+`}`)))
		}},
		{"streamed tokens of a response", responses, 500, func(n, _ int) string {
			return fmt.Sprintf(`"input":"hi","stream":true,"max_output_tokens":%d`, n)
		}},
		{"tools", chatRoute, 20, func(n, _ int) string {
			return hi + `,"max_tokens":1,"tools":` + array(n, func(i int) string { return tool(fmt.Sprint("f", i), properties(5)) })
		}},
		{"samples", chatRoute, 12, func(n, _ int) string { return fmt.Sprintf(hi+`,"max_tokens":64,"n":%d`, n) }},
		{"output tokens", chatRoute, 1000, func(n, _ int) string { return fmt.Sprintf(hi+`,"max_tokens":%d`, n) }},
		{"streamed tokens with logprobs", chatRoute, 500, func(n, _ int) string {
			return fmt.Sprintf(hi+`,"stream":true,"logprobs":true,"top_logprobs":5,"max_tokens":%d`, n)
		}},
		{"constrained tokens", chatRoute, 500, func(n, _ int) string {
			return fmt.Sprintf(hi+`,"guided_regex":"[a-z ]+","ignore_eos":true,"max_tokens":%d`, n)
		}},
		{"echoed tokens with logprobs", textRoute, 2000, func(n, _ int) string {
			return `"echo":true,"logprobs":5,"max_tokens":0,"prompt":` + array(n, each("500"))
		}},
		{"stop strings", chatRoute, 6, func(n, _ int) string { return hi + `,"max_tokens":200,"stop":` + array(n, numbered(`"stop %d"`)) }},
		{"a schema's properties", chatRoute, 20, func(n, run int) string {
			return fmt.Sprintf(hi+`,"max_tokens":8,"guided_json":{"title":"%d",%s`, run, properties(n)[1:])
		}},
		{"tokenized bytes", "/tokenize", 100_000, func(n, _ int) string { return `"prompt":` + text(sentence, n) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			run := 0
			// cost returns the host's processor time and allocated bytes for one request.
			cost := func(size int) (seconds, bytes float64) {
				const cpu, allocated = "process_cpu_seconds_total", "go_memstats_alloc_bytes_total"
				seconds, bytes = -s.metric(t, cpu), -s.metric(t, allocated)
				count := 0.0
				for began := time.Now(); time.Since(began) < time.Second; count++ {
					run++
					s.post(t, c.route, seeded(run)+c.fields(size, run)+"}")
				}
				return (seconds + s.metric(t, cpu)) / count, (bytes + s.metric(t, allocated)) / count
			}
			var times, memories []float64
			for range 3 {
				usualTime, usualBytes := cost(c.usual)
				largeTime, largeBytes := cost(10 * c.usual)
				times, memories = append(times, largeTime/usualTime), append(memories, largeBytes/usualBytes)
			}
			slices.Sort(times)
			slices.Sort(memories)
			t.Logf("%d to %d: %.1f times the time, %.1f times the memory", c.usual, 10*c.usual, times[1], memories[1])
			assert.LessOrEqual(t, max(times[1], memories[1]), 12.0)
		})
	}
}

func (s *server) post(t *testing.T, route, body string) string {
	response, err := http.Post(s.url+route, "application/json", strings.NewReader(body))
	require.NoError(t, err)
	answer, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.Equal(t, http.StatusOK, response.StatusCode, "%.300s", answer)
	return string(answer)
}

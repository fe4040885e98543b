package batch

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

// echo answers with the request's body, or with the status that it asks for.
type echo struct {
	calls atomic.Int64
	// before, unless nil, sees the body's i first, and may return a status.
	before func(ctx context.Context, n int) int
}

func (e *echo) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	e.calls.Add(1)
	text, _ := io.ReadAll(r.Body)
	var body struct{ I, Status int }
	_ = json.Unmarshal(text, &body)
	if e.before != nil {
		body.Status = cmp.Or(e.before(r.Context(), body.I), body.Status)
	}
	if body.Status != 0 {
		w.WriteHeader(body.Status)
		text = fmt.Appendf(nil, `{"error":{"message":"refused","type":"T","param":"p","code":%d}}`, body.Status)
	}
	_, _ = w.Write(append(text, '\n'))
}

func requestLine(id, body string) string {
	return fmt.Sprintf(`{"custom_id":%q,"method":"POST","url":"/v1/completions","body":%s}`+"\n", id, body)
}

func requestLines(count int) (text string) {
	for n := range count {
		text += requestLine(fmt.Sprint("r", n), fmt.Sprintf(`{"i":%d,"text":"<茶🍵>"}`, n))
	}
	return text
}

func files(t *testing.T, input string) Config {
	dir := t.TempDir()
	cfg := Config{Input: filepath.Join(dir, "in.jsonl"), Output: filepath.Join(dir, "out.jsonl")}
	write(t, cfg.Input, input)
	return cfg
}

func write(t *testing.T, path, text string) {
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func run(ctx context.Context, cfg Config, handler http.Handler) (Counts, error) {
	return runWith(ctx, cfg, handler, Options{Concurrency: 4})
}

func runWith(ctx context.Context, cfg Config, handler http.Handler, opts Options) (Counts, error) {
	job, err := Open(cfg)
	if err != nil {
		return Counts{}, err
	}
	err = job.Run(ctx, handler, opts)
	return job.Counts(), cmp.Or(err, job.Close())
}

// answers returns the output of an undisturbed run.
func answers(t *testing.T, input string) string {
	cfg := files(t, input)
	_, err := run(t.Context(), cfg, &echo{})
	require.NoError(t, err)
	return read(t, cfg.Output)
}

func TestAnAnswerHasOpenAIsForm(t *testing.T) {
	// The digest is from: printf '1\n%s' LINE | sha256sum
	const digest = "678c7cd2322642e42c74d8c6d42e9d8f"
	assert.Equal(t, `{"id":"batch_req_`+digest+`","custom_id":"a","response":{"status_code":200,"request_id":"req_`+digest+`","body":{"x":"<b>"}},"error":null}`+"\n",
		answers(t, requestLine("a", `{"x":"<b>"}`)))
}

func TestAJobsSeedGivesEachUnseededLineItsOwnRepeatableOne(t *testing.T) {
	var input string
	for _, body := range []string{`{ }`, `{ }`, `{"n":1,"seed":null}`, `{"seed":-1}`, `{"seed":0}`} {
		input += requestLine("a", body)
	}
	seeds := func(seed int64, concurrency int) (all []int64) {
		cfg := files(t, input)
		job, err := Open(cfg)
		require.NoError(t, err)
		require.NoError(t, cmp.Or(job.Run(t.Context(), &echo{}, Options{Seed: &seed, Concurrency: concurrency}), job.Close()))
		for text := range strings.Lines(read(t, cfg.Output)) {
			var answer struct {
				Response struct{ Body struct{ Seed int64 } }
			}
			require.NoError(t, json.Unmarshal([]byte(text), &answer))
			all = append(all, answer.Response.Body.Seed)
		}
		return all
	}
	first, other := seeds(7, 1), seeds(8, 1)
	assert.Equal(t, first, seeds(7, 5))
	assert.Zero(t, first[4], "its own")
	distinct := slices.Compact(slices.Sorted(slices.Values(slices.Concat(first, other))))
	assert.Len(t, distinct, 9)
	assert.Zero(t, distinct[0])
}

func TestABadLineGetsAnErrorAndTheRestRun(t *testing.T) {
	for want, c := range map[string]struct {
		line, customID string
		status         int
	}{
		"line 3: not valid JSON":                        {`{"custom_id":"x` + "\n", `null`, 400},
		"line 3: not valid JSON (invalid character 'N'": {requestLine("x", `{"temperature":NaN}`), `"x"`, 400},
		"line 3: not a JSON object":                     {"[1]\n", `null`, 400},
		"line 3: url must be a string":                  {`{"custom_id":7,"url":1}` + "\n", `7`, 400},
		`line 3: method is "GET"`:                       {`{"custom_id":"x","method":"GET"}` + "\n", `"x"`, 400},
		`line 3: url is "/metrics"`:                     {`{"custom_id":"x","url":"/metrics"}` + "\n", `"x"`, 400},
		"line 3: body must be a JSON":                   {requestLine("x", "null"), `"x"`, 400},
		"line 3: stream must be false":                  {requestLine("x", `{"stream":true}`), `"x"`, 400},
		"line 3: not UTF-8":                             {requestLine("x", `{"a":"caf`+"\xe9"+`"}`), `"x"`, 400},
		"line 3: lines end in a carriage return (CR)":   {"{}\r{}\n", `null`, 400},
		"line 3: longer than 17 MiB":                    {strings.Repeat("x", maxLineBytes+1) + "\n", `null`, 400},
		"refused":                                       {requestLine("x", `{"status":500}`), `"x"`, 500},
	} {
		cfg := files(t, requestLine("first", "{}")+"\n"+c.line+requestLine("last", "{}"))
		counts, err := run(t.Context(), cfg, &echo{})
		require.NoError(t, err, want)
		assert.Equal(t, Counts{Total: 3, Done: 3, Failed: 1}, counts, want)
		lines := strings.Split(read(t, cfg.Output), "\n")
		assert.Regexp(t, `"last".*"error":null`, lines[2])
		var r result
		require.NoError(t, json.Unmarshal([]byte(lines[1]), &r))
		assert.Contains(t, r.Error.Message, want)
		assert.Equal(t, []any{c.customID, c.status, "null"}, []any{string(r.CustomID), r.Response.StatusCode, string(r.Response.Body)}, want)
	}
}

func TestAnInputReadsTheSameHoweverItWasSaved(t *testing.T) {
	input := requestLines(3)
	windows := strings.ReplaceAll(input, "\n", "\r\n")
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(windows)
		require.NoError(t, err)
		return text
	}
	want := answers(t, input)
	require.Equal(t, 3, strings.Count(want, `"text":"<茶🍵>"}},"error":null`))
	for name, saved := range map[string]string{
		"BOM": "\uFEFF" + input, "CRLF": windows, "UTF-16LE": utf16(unicode.LittleEndian), "UTF-16BE": utf16(unicode.BigEndian),
		"CR CR LF":    strings.ReplaceAll(input, "\n", "\r\r\n"),
		"joined":      strings.ReplaceAll(input, "\n", "\n\uFEFF"),
		"blank lines": "\n" + strings.ReplaceAll(input, "\n", "\n \t\n"), "no last newline": strings.TrimSpace(input),
	} {
		assert.Equal(t, want, answers(t, saved), name)
	}
}

func TestASlowRequestHoldsBackOnlyAWindowOfAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := files(t, requestLines(100))
		slow, rest := make(chan struct{}), make(chan struct{})
		handler := &echo{before: func(_ context.Context, n int) int {
			if <-rest; n == 2 {
				<-slow
			}
			return 0
		}}
		go func() {
			_, err := run(t.Context(), cfg, handler)
			assert.NoError(t, err)
		}()
		synctest.Wait()
		assert.EqualValues(t, 4, handler.calls.Load(), "the concurrency")

		close(rest)
		synctest.Wait()
		assert.Equal(t, 2, strings.Count(read(t, cfg.Output), "\n"), "answers are written as they come")
		assert.EqualValues(t, 2+4*windowFactor, handler.calls.Load())
		_, err := Open(Config{Input: cfg.Input, Output: cfg.Output, Resume: true})
		assert.ErrorContains(t, err, "another run is writing")

		close(slow)
		synctest.Wait()
		n := 0
		for text := range strings.Lines(read(t, cfg.Output)) {
			assert.Contains(t, text, fmt.Sprintf(`"custom_id":"r%d"`, n))
			n++
		}
		assert.Equal(t, 100, n)
	})
}

func TestResumingFromAnyCutLosesAndRepeatsNothing(t *testing.T) {
	same := requestLine("same", "{}")
	input := same + same + requestLine("bad", `{"status":400}`) + requestLines(1)
	whole := answers(t, input)
	cfg := files(t, input)
	cfg.Resume = true
	cuts := []string{whole, whole[:200] + "\x00\x00"}
	for size := range len(whole) {
		// Every cut near a line's end, and some of the others.
		if size%37 == 0 || strings.Contains(whole[max(0, size-2):min(size+2, len(whole))], "\n") {
			cuts = append(cuts, whole[:size])
		}
	}
	for _, cut := range cuts {
		write(t, cfg.Output, cut)
		handler := &echo{}
		counts, err := run(t.Context(), cfg, handler)
		require.NoError(t, err, cut)
		require.Equal(t, whole, read(t, cfg.Output), cut)
		assert.EqualValues(t, 4-strings.Count(cut, "\n"), handler.calls.Load(), cut)
		assert.Equal(t, Counts{Total: 4, Done: 4, Failed: 1}, counts)
	}
}

func TestAnOutageIsNotRecordedAsAnAnswer(t *testing.T) {
	input := requestLines(20)
	for name, outage := range map[string]func(context.CancelFunc) int{
		"engine failed": func(context.CancelFunc) int { return http.StatusServiceUnavailable },
		"interrupted":   func(cancel context.CancelFunc) int { cancel(); return http.StatusInternalServerError },
	} {
		cfg := files(t, input)
		ctx, cancel := context.WithCancel(t.Context())
		counts, err := run(ctx, cfg, &echo{before: func(_ context.Context, n int) int {
			if n == 10 {
				return outage(cancel)
			}
			return 0
		}})
		cancel()
		require.Error(t, err, name)
		assert.LessOrEqual(t, counts.Done, 10)

		cfg.Resume = true
		_, err = run(t.Context(), cfg, &echo{})
		require.NoError(t, err)
		assert.Equal(t, answers(t, input), read(t, cfg.Output), name)
	}
}

func TestAnOutputThatIsNotThisJobsIsLeftAlone(t *testing.T) {
	input := requestLines(2)
	for want, c := range map[string]struct {
		output string
		resume bool
	}{
		"is not empty; add --resume":            {answers(t, input), false},
		"line 2 of .* not the answer to line 2": {answers(t, requestLines(1)+requestLine("r1", `{"other":1}`)), true},
		"more lines than the 2 requests":        {answers(t, requestLines(3)), true},
		"line 1 of .* not the answer":           {"somebody's notes, without a newline", true},
	} {
		cfg := files(t, input)
		cfg.Resume = c.resume
		write(t, cfg.Output, c.output)
		_, err := run(t.Context(), cfg, &echo{})
		require.Error(t, err, want)
		assert.Regexp(t, want, err.Error())
		assert.Equal(t, c.output, read(t, cfg.Output))
	}
}

func TestOverwritingWaitsForTheRun(t *testing.T) {
	cfg := files(t, requestLines(1))
	cfg.Overwrite = true
	write(t, cfg.Output, "old")
	job, err := Open(cfg)
	require.NoError(t, err)
	assert.Equal(t, "old", read(t, cfg.Output), "the model may yet fail to load")
	require.NoError(t, job.Run(t.Context(), &echo{}, Options{}))
	require.NoError(t, job.Close())
	assert.Equal(t, answers(t, requestLines(1)), read(t, cfg.Output))
}

func TestTheInputIsNeverTheOutput(t *testing.T) {
	input := files(t, requestLines(1)).Input
	require.NoError(t, os.Symlink(input, input+".soft"))
	require.NoError(t, os.Link(input, input+".hard"))
	for _, output := range []string{input, filepath.Dir(input) + "/./in.jsonl", input + ".soft", input + ".hard"} {
		_, err := run(t.Context(), Config{Input: input, Output: output, Overwrite: true}, &echo{})
		assert.ErrorContains(t, err, "is the input file")
	}
	assert.Equal(t, requestLines(1), read(t, input))
}

func TestAnUnusableInputCreatesNoOutput(t *testing.T) {
	cfg := files(t, "\n\n")
	array := files(t, "[\n  {\n    \"custom_id\": \"a\"\n  }\n]\n").Input
	for input, want := range map[string]string{
		cfg.Input: "holds no requests", array: "a whole JSON object on each line",
		files(t, strings.ReplaceAll(requestLines(2), "\n", "\r")).Input: "carriage return (CR) alone",

		cfg.Input + "x": "no such file", t.TempDir(): "must be a regular file",
	} {
		_, err := Open(Config{Input: input, Output: cfg.Output})
		assert.ErrorContains(t, err, want)
		assert.NoFileExists(t, cfg.Output)
	}
}

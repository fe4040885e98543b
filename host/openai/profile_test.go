package openai_test

import (
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

const fiveTokens = `{"prompt":"secret","max_tokens":5,"ignore_eos":true,"seed":1}`

// profiled starts a server with further members of --profiler-config, and returns the traces' folder.
func profiled(t *testing.T, o apitest.Options, members string) (*apitest.Server, string) {
	dir := filepath.Join(t.TempDir(), "traces")
	o.Engine.ProfilerConfig = fmt.Sprintf(`{"profiler":"torch","torch_profiler_dir":%q%s}`, dir, members)
	return apitest.Start(t, o), dir
}

// readTrace returns the spans of a trace, by step and name.
func readTrace(t *testing.T, path string) map[int64]map[string]gjson.Result {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	if strings.HasSuffix(path, ".gz") {
		unzipped, err := gzip.NewReader(strings.NewReader(string(data)))
		require.NoError(t, err)
		data, err = io.ReadAll(unzipped)
		require.NoError(t, err)
	}
	require.True(t, gjson.ValidBytes(data))
	assert.NotContains(t, string(data), "secret")
	steps := map[int64]map[string]gjson.Result{}
	for _, span := range gjson.GetBytes(data, `traceEvents.#(ph=="X")#`).Array() {
		id := span.Get("args.step").Int()
		if steps[id] == nil {
			steps[id] = map[string]gjson.Result{}
		}
		steps[id][span.Get("name").Str] = span
	}
	return steps
}

func stopProfile(t *testing.T, s *apitest.Server, dir string) map[int64]map[string]gjson.Result {
	return readTrace(t, filepath.Join(dir, s.Post(t, "/stop_profile", "").Get("trace").Str))
}

func TestATraceHasEachStageOfEachStepOnOneClock(t *testing.T) {
	t.Parallel()
	for revision, orders := range map[int][][]string{
		3: {{"schedule", "submit", "wait", "update", "deliver"}},
		4: {{"schedule", "submit", "wait", "update", "deliver"}, {"schedule", "execute", "sample", "update"}},
	} {
		s, dir := profiled(t, apitest.Options{Engine: host.Config{Plugins: host.PluginConfig{Revision: revision}}}, "")
		s.Post(t, "/start_profile", fiveTokens)
		s.Post(t, textRoute, fiveTokens)
		s.Post(t, "/start_profile", "")
		steps := stopProfile(t, s, dir)
		for id := int64(1); id <= 5; id++ {
			require.Len(t, steps[id], 5+2*(len(orders)-1), "step %d", id)
			for _, order := range orders {
				var times []float64
				for _, name := range order {
					// A float64 is exact only to within a nanosecond.
					begin := steps[id][name].Get("ts").Num
					times = append(times, begin, max(begin, begin+steps[id][name].Get("dur").Num-0.001))
				}
				assert.True(t, slices.IsSorted(times), "step %d: %v at %v", id, order, times)
			}
		}
		assert.JSONEq(t, `{"step":1,"requests":1,"ahead":0,"scheduled_tokens":6,"sampled_tokens":1,"attention_state":"Scripted"}`, steps[1]["wait"].Get("args").Raw)
		assert.Equal(t, revision == 4, steps[4]["wait"].Get("args.ahead").Bool())
	}
}

func TestATraceKeepsToItsDelayAndLimitEachTime(t *testing.T) {
	t.Parallel()
	s, dir := profiled(t, apitest.Options{}, `,"delay_iterations":1,"max_iterations":2,"torch_profiler_use_gzip":false`)
	for range 2 {
		s.Post(t, "/start_profile", "")
		s.Post(t, textRoute, fiveTokens)
		steps := stopProfile(t, s, dir)
		assert.Len(t, steps, 2)
		assert.NotContains(t, steps, int64(1))
	}
	files, err := filepath.Glob(filepath.Join(dir, "*.json"))
	require.NoError(t, err)
	assert.Len(t, files, 2)
}

func TestATraceSurvivesACrashAFailureToWriteAndTheEnginesEnd(t *testing.T) {
	t.Parallel()
	script := scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Crash}, Once: filepath.Join(t.TempDir(), "once")}
	s, dir := profiled(t, apitest.Options{Script: script}, "")
	s.Post(t, "/start_profile", "")
	s.Post(t, textRoute, fiveTokens)
	require.NoError(t, os.Remove(dir))
	response := s.Do(t, http.MethodPost, "/stop_profile", "")
	assert.Equal(t, http.StatusInternalServerError, response.Status)
	assert.Contains(t, response.Body, "cannot write the trace")

	require.NoError(t, os.Mkdir(dir, 0o700))
	require.NoError(t, s.Engine.Close())
	files, err := filepath.Glob(filepath.Join(dir, "*.json.gz"))
	require.NoError(t, err)
	require.Len(t, files, 1)
	steps := readTrace(t, files[0])
	assert.Contains(t, steps[1], "submit")
	assert.NotContains(t, steps[1], "update", "the plugin crashed")
	assert.Contains(t, steps[6], "sample")
}

func TestProfilingNeedsTheFlagAndTheKey(t *testing.T) {
	t.Parallel()
	plain := apitest.Start(t, apitest.Options{})
	keyed, _ := profiled(t, apitest.Options{API: openai.Config{APIKeys: []string{"key"}}}, "")
	for _, route := range []string{"/start_profile", "/stop_profile"} {
		response := plain.Do(t, http.MethodPost, route, "")
		assert.Equal(t, http.StatusNotFound, response.Status)
		assert.Contains(t, response.Body, "--profiler-config")
		assert.Equal(t, http.StatusUnauthorized, keyed.Do(t, http.MethodPost, route, "").Status)
	}
	response := keyed.Do(t, http.MethodPost, "/stop_profile", "", "Authorization", "Bearer key")
	assert.Equal(t, http.StatusBadRequest, response.Status)
	assert.Contains(t, response.Body, "has not been started")
}

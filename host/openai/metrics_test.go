package openai_test

import (
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/internal/testing/scripted"
	"github.com/belay-engine/belay/plugin"
)

// scrape returns the engine's series, without the two labels that all must have.
func scrape(t *testing.T, s *apitest.Server) map[string]float64 {
	series := map[string]float64{}
	strip := strings.NewReplacer(`engine="0",`, "", `model_name="tiny",`, "", `model_name="tiny"`, "")
	for line := range strings.Lines(s.Do(t, http.MethodGet, "/metrics", "").Body) {
		if !strings.HasPrefix(line, "vllm:") && !strings.HasPrefix(line, "belay_") {
			continue
		}
		require.True(t, strings.Contains(line, `engine="0"`) && strings.Contains(line, `model_name="tiny"`), line)
		name, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		value, err := strconv.ParseFloat(number, 64)
		require.NoError(t, err)
		series[strings.NewReplacer("{}", "", ",}", "}").Replace(strip.Replace(name))] = value
	}
	return series
}

func TestMetricsStartAtZeroAndCount(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{NumBlocks: 8}, Script: scripted.Script{
		Replies:  replies{1: apitest.Say("ok")},
		Counters: []plugin.Counter{{Name: "graph_replays", Delta: 2}, {Name: "steps", Delta: 1}, {Name: "not a name", Delta: 1}},
	}})
	before := scrape(t, s)
	s.Post(t, textRoute, `{"prompt":`+repeated("5", 20)+`,"seed":1}`)
	s.Stream(t, textRoute, `{"prompt":`+repeated("5", 20)+`,"max_tokens":5}`)
	await(t, s, idle)
	after := scrape(t, s)

	for name, want := range map[string]float64{
		"vllm:num_requests_running": 0, "vllm:num_requests_waiting": 0, "vllm:kv_cache_usage_perc": 0, "vllm:gpu_cache_usage_perc": 0,
		"vllm:prompt_tokens_total": 40, "vllm:generation_tokens_total": 8, "vllm:num_preemptions_total": 0,
		"vllm:prefix_cache_queries_total": 40, "vllm:prefix_cache_hits_total": 16,
		"vllm:gpu_prefix_cache_queries_total": 40, "vllm:gpu_prefix_cache_hits_total": 16,
		`vllm:request_success_total{finished_reason="stop"}`: 1, `vllm:request_success_total{finished_reason="length"}`: 1,
		`vllm:request_success_total{finished_reason="abort"}`: 0,
		"vllm:time_to_first_token_seconds_count":              2, "vllm:e2e_request_latency_seconds_count": 2,
		"vllm:inter_token_latency_seconds_count": 6, "vllm:time_per_output_token_seconds_count": 6,
		"vllm:request_time_per_output_token_seconds_count": 2, "vllm:request_queue_time_seconds_count": 2,
		"vllm:request_prefill_time_seconds_count": 2, "vllm:request_decode_time_seconds_count": 2,
		"vllm:request_prompt_tokens_sum": 40, `vllm:request_generation_tokens_bucket{le="2"}`: 0, `vllm:request_generation_tokens_bucket{le="50"}`: 2,
		"belay_plugin_restarts_total": 0, `belay_steps_total{attention_state="DecodeOnly"}`: 0,
	} {
		if assert.Contains(t, before, name) {
			assert.Zero(t, before[name], name)
			assert.Equal(t, want, after[name], name)
		}
	}
	assert.EqualValues(t, 1, before[`vllm:cache_config_info{block_size="16",enable_prefix_caching="True",num_gpu_blocks="8"}`])
	assert.EqualValues(t, 8, after[`belay_steps_total{attention_state="Scripted"}`])
	assert.EqualValues(t, 16, after["belay_graph_replays_total"])
	assert.EqualValues(t, 2, after[`belay_http_requests_total{route="/v1/completions",status="200"}`])
	assert.InDelta(t, after["vllm:request_decode_time_seconds_sum"], after["vllm:inter_token_latency_seconds_sum"], 1e-9)
	assert.InDelta(t, after["vllm:e2e_request_latency_seconds_sum"],
		after["vllm:time_to_first_token_seconds_sum"]+after["vllm:request_decode_time_seconds_sum"], 1e-9)

	problems, err := promlint.New(strings.NewReader(s.Do(t, http.MethodGet, "/metrics", "").Body)).Lint()
	require.NoError(t, err)
	for _, problem := range problems {
		assert.Equal(t, "metric names should not contain ':'", problem.Text, problem.Metric)
	}
}

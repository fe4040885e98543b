package openai_test

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/internal/testing/scripted"
	"github.com/belay-engine/belay/plugin"
)

func TestFieldsReachTheSampler(t *testing.T) {
	t.Parallel()
	record := filepath.Join(t.TempDir(), "record")
	s := apitest.Start(t, apitest.Options{
		Script: scripted.Script{Record: record}, Files: map[string]string{"generation_config.json": `{"temperature":0.7}`},
	})
	sampling := func(fields string) (got plugin.Sampling) {
		s.Post(t, textRoute, `{"prompt":"a","max_tokens":2,`+fields+`}`)
		data, err := os.ReadFile(record)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(data, &got))
		require.NoError(t, os.Remove(record))
		return got
	}

	assert.Zero(t, sampling(`"temperature":0`).Temperature)
	assert.EqualValues(t, float32(0.7), sampling(`"temperature":null,"stop":null,"logprobs":null,"n":null,"stream_options":null,"suffix":null`).Temperature)
	assert.EqualValues(t, float32(0.7), sampling(`"Temperature":0,"user":"u","keep_alive":{"a":[1]}`).Temperature)
	assert.Zero(t, sampling(`"seed":0,"best_of":1,"use_beam_search":false,"bad_words":[ ],"priority":0,"response_format":{"type":"text"}`).Seed)
	assert.EqualValues(t, 1<<63-1, sampling(`"seed":9223372036854775807`).Seed)
	assert.NotEqual(t, sampling(`"seed":-1`).Seed, sampling(`"seed":-1`).Seed)
	assert.Equal(t, plugin.Sampling{
		Temperature: 1.5, TopP: 0.5, TopK: 40, MinP: 0.25, RepetitionPenalty: 1.25, FrequencyPenalty: -1, PresencePenalty: 2,
		LogitBias: map[int32]float32{7: -100}, AllowedTokens: []int32{8, 9}, MinTokens: 1, StopTokens: []int32{11}, Seed: 5,
	}, sampling(`"temperature":1.5,"top_p":0.5,"top_k":40.0,"min_p":0.25,"repetition_penalty":1.25,"frequency_penalty":-1,"presence_penalty":2,
		"logit_bias":{"7":-500},"allowed_token_ids":[9,8],"min_tokens":1,"stop_token_ids":[11],"ignore_eos":true,"seed":5`))
	assert.Equal(t, plugin.Sampling{
		Temperature: 0.5, TopP: 1, TopK: 40, RepetitionPenalty: 1, LogitBias: map[int32]float32{7: -2}, StopTokens: []int32{11}, Seed: 1<<63 - 1,
	}, sampling(`"temperature":" 0.5","top_k":"40","logit_bias":{"7":"-2"},"stop_token_ids":["11"],"ignore_eos":"True","stream":0,"seed":"9223372036854775807",
		"best_of":"1","use_beam_search":"false"`))
}

func TestBadRequestsAreRefusedByName(t *testing.T) {
	t.Parallel()
	record := filepath.Join(t.TempDir(), "record")
	s := apitest.Start(t, apitest.Options{Script: scripted.Script{Record: record}})

	common := map[string]string{
		`"n":0`: "n", `"n":129`: "n", `"n":4294967297`: "n", `"n":1.5`: "n", `"max_tokens":0`: "max_tokens", `"max_tokens":"9x"`: "max_tokens",
		`"max_completion_tokens":65`: "max_completion_tokens", `"min_tokens":5,"max_tokens":4`: "min_tokens",
		`"temperature":-1`: "temperature", `"temperature":1e999`: "temperature", `"top_p":0`: "top_p", `"seed":1e30`: "seed", `"stream":2`: "stream",
		`"stop":""`: "stop", `"stop":[null]`: "stop[0]", `"stop":7`: "stop", `"stop":` + repeated(`"a"`, 65): "stop", `"stop":"` + strings.Repeat("a", 257) + `"`: "stop",
		`"stop_token_ids":[null]`: "stop_token_ids", `"logit_bias":{"a":1}`: "logit_bias", `"logit_bias":{"1":"a"}`: "logit_bias", `"allowed_token_ids":[]`: "allowed_token_ids",
		`"stream_options":{"include_usage":"yes"}`: "stream_options.include_usage", `"stream":true,"prompt_logprobs":1`: "prompt_logprobs",
		`"best_of":3`: "best_of", `"use_beam_search":true`: "use_beam_search", `"suffix":"x"`: "suffix", `"bad_words":[""]`: "bad_words[0]",
		`"chat_template":"{{ 1 }}"`: "chat_template", `"truncation_side":"up"`: "truncation_side", `"top_k":"NaN"`: "top_k", `"priority":1.5`: "priority", `"model":3`: "model",
	}
	for _, id := range []string{"512", "-1", "4294967301"} {
		common[`"logit_bias":{"`+id+`":1}`] = "logit_bias"
		common[`"min_tokens":2,"stop_token_ids":[`+id+`]`] = "stop_token_ids"
		refused(t, s, textRoute, `{"prompt":[`+id+`]}`, "prompt")
		refused(t, s, "/detokenize", `{"tokens":[`+id+`]}`, "tokens")
	}
	for fields, param := range common {
		assert.Contains(t, refused(t, s, textRoute, `{"prompt":"a",`+fields+`}`, param), param)
		assert.Contains(t, refused(t, s, chatRoute, `{`+hi+`,`+fields+`}`, param), param)
	}

	for prompt, param := range map[string]string{
		`""`: "prompt", `[]`: "prompt", `[[]]`: "prompt", `["fig",""]`: "prompt", `null`: "prompt", `7`: "prompt", `[1,"a"]`: "prompt", `["a",1]`: "prompt[1]",
		repeated(`"a"`, 1025): "prompt", repeated(`"a"`, 9) + `,"n":128`: "n", `"a","logprobs":21`: "logprobs", `"a","logprobs":true`: "logprobs",
		`"` + strings.Repeat("a", 1<<19) + `","echo":true,"n":128`: "echo",
		`"a","echo":true,"logprobs":-1`:                            "logprobs", `"a","echo":true,"max_tokens":0,"min_tokens":1`: "min_tokens",
	} {
		refused(t, s, textRoute, `{"prompt":`+prompt+`}`, param)
	}
	for fields, param := range map[string]string{
		`"messages":[]`: "messages", `"messages":"hi"`: "messages", `"messages":[null]`: "messages[0].role", `"messages":[{"role":7}]`: "messages[0].role",
		`"messages":[{"role":"user","content":7}]`:                                                    "messages[0].content",
		`"messages":[{"role":"user","content":[{"type":"video_url"}]}]`:                               "messages[0].content[0].type",
		`"messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":1234}}]}]`: "messages[0].tool_calls[0].function.arguments",
		hi + `,"top_logprobs":2`: "top_logprobs", hi + `,"echo":"maybe"`: "echo",
		hi + `,"tools":[{"type":"function"}]`: "tools[0].function.name", hi + `,"tools":[{"type":"custom"}]`: "tools[0].type", hi + `,"functions":[{}]`: "functions",
		hi + `,"tool_choice":"any"`: "tool_choice", hi + `,"tool_choice":"required"`: "tool_choice",
		hi + `,` + paintTool + `,"tool_choice":{"type":"function","function":{"name":"sand"}}`: "tool_choice",
		hi + `,"continue_final_message":true,"add_generation_prompt":true`:                     "add_generation_prompt",
		hi + `,"chat_template_kwargs":[]`:                                                      "chat_template_kwargs",
	} {
		refused(t, s, chatRoute, "{"+fields+"}", param)
	}
	for body, want := range map[string]string{
		``: "not valid JSON", `{"prompt":"a"`: "not valid JSON", `{} {}`: "at byte 4", `[]`: "a JSON object", "{\"prompt\":\"\xff\"}": "not UTF-8",
		`{"x":` + strings.Repeat("[", 128) + strings.Repeat("]", 128) + `}`: "128 levels",
	} {
		assert.Contains(t, refused(t, s, textRoute, body, ""), want)
	}
	assert.Equal(t, "top_logprobs is 21, but must be from 0 to 20 (--max-logprobs)",
		refused(t, s, chatRoute, `{`+hi+`,"logprobs":true,"top_logprobs":21}`, "top_logprobs"))
	assert.NoFileExists(t, record, "the plugin saw a request")

	s.Post(t, textRoute, "\ufeff"+`{"prompt":"a","y":"\"`+strings.Repeat("[", 200)+`","x":`+strings.Repeat("[", 127)+strings.Repeat("]", 127)+`}`)
}

func TestLongRequests(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{})

	t.Run("beyond the context", func(t *testing.T) {
		for _, stream := range []string{"false", "true"} {
			for _, c := range []struct{ fields, param, numbers string }{
				{repeated("5", 65), "prompt", "has 65"},
				{repeated("5", 64) + `,"max_tokens":1`, "prompt", "has 64"},
				{repeated("5", 60) + `,"max_tokens":65`, "max_tokens", "has 60 and max_tokens asks for 65"},
				{`"` + strings.Repeat("a ", 1<<16) + `"`, "prompt", "more than 128"},
			} {
				message := refused(t, s, textRoute, `{"stream":`+stream+`,"prompt":`+c.fields+`}`, c.param)
				assert.Contains(t, message, "prompt is too long: This model's maximum context length is 64 tokens")
				assert.Contains(t, message, c.numbers)
			}
		}
	})
	t.Run("up to the context", func(t *testing.T) {
		assert.EqualValues(t, 4, s.Post(t, textRoute, `{"prompt":`+repeated("5", 60)+`,"max_tokens":4}`).Get("usage.completion_tokens").Int())
		cut := s.Post(t, textRoute, `{"prompt":`+repeated("5", 60)+`,"max_tokens":64}`)
		assert.JSONEq(t, `[4,"length"]`, cut.Get("[usage.completion_tokens,choices.0.finish_reason]").Raw)
		response := s.Post(t, chatRoute, `{"messages":[{"role":"user","content":"`+strings.Repeat("a", 41)+`"}]}`)
		assert.JSONEq(t, `[60,4]`, response.Get("usage.[prompt_tokens,completion_tokens]").Raw)
	})
	t.Run("beyond the body's limit", func(t *testing.T) {
		for _, c := range []struct {
			path     string
			declared int64
			want     string
		}{{textRoute, 16<<20 + 1, "16 MiB"}, {"/tokenize", -1, "4 MiB"}} {
			request := httptest.NewRequest(http.MethodPost, c.path, io.LimitReader(endless{}, 17<<20))
			request.ContentLength = c.declared
			response := httptest.NewRecorder()
			s.Config.Handler.ServeHTTP(response, request)
			assert.Equal(t, http.StatusRequestEntityTooLarge, response.Code)
			assert.Contains(t, response.Body.String(), c.want)
		}
	})
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

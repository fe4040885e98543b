package openai_test

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
)

func TestValidateNamesTheFlag(t *testing.T) {
	t.Parallel()
	require.NoError(t, openai.Config{Root: "m", ToolCallParser: "llama4_json", ReasoningParser: "deepseek_r1"}.Validate())
	require.NoError(t, openai.Config{}.Validate())
	for want, cfg := range map[string]openai.Config{
		`--tool-call-parser is "jamba", but must be one of deepseek_v3, deepseek_v31,`: {ToolCallParser: "jamba"},
		`--reasoning-parser is "hermes", but must be one of deepseek_r1, deepseek_v3,`: {ReasoningParser: "hermes"},
		"--api-key cannot be empty":                            {APIKeys: []string{"k", ""}},
		"--default-chat-template-kwargs must be a JSON object": {TemplateArgs: "[1]"},
		`--allowed-origins has "localhost:3000"`:               {AllowedOrigins: []string{"localhost:3000"}},
		"--max-request-memory is 100 bytes":                    {MaxRequestMemory: 100},
		"--served-model-name":                                  {ModelNames: []string{""}},
	} {
		assert.ErrorContains(t, cfg.Validate(), want)
	}
}

func TestRoutes(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{ModelNames: []string{"tiny", "org/alias"}, Root: "/models/tiny", Version: "1.2.3"}})

	assert.JSONEq(t, `["list",[["tiny","model","belay","/models/tiny",null,64],["org/alias","model","belay","/models/tiny",null,64]]]`,
		s.Do(t, http.MethodGet, "/v1/models", "").Get("[object,data.#.[id,object,owned_by,root,parent,max_model_len]]").Raw)
	assert.Equal(t, "org/alias", s.Do(t, http.MethodGet, "/v1/models/org/alias", "").Get("id").Str)
	assert.Equal(t, "tiny", s.Post(t, textRoute, `{"model":"org/alias","prompt":"a"}`).Get("model").Str)
	assert.JSONEq(t, `{"version":"1.2.3"}`, s.Do(t, http.MethodGet, "/version", "").Body)
	assert.JSONEq(t, `{"count":2,"max_model_len":64,"tokens":[100,2],"token_strs":["a","<|im_end|>"]}`,
		s.Post(t, "/tokenize", `{"prompt":"a<|im_end|>","return_token_strs":true}`).Body)
	assert.JSONEq(t, `[]`, s.Post(t, "/tokenize", `{"prompt":""}`).Get("tokens").Raw)
	assert.EqualValues(t, 500, s.Post(t, "/tokenize", `{"prompt":"`+strings.Repeat("a", 500)+`"}`).Get("count").Int())
	assert.JSONEq(t, `{"prompt":"a<|im_end|>"}`, s.Post(t, "/detokenize", `{"tokens":[100,2]}`).Body)
	refused(t, s, "/tokenize", `{}`, "prompt")
	refused(t, s, "/detokenize", `{}`, "tokens")

	for _, c := range []struct {
		method, path, body string
		status             int
	}{
		{http.MethodPost, textRoute, `{"model":"other","prompt":"a"}`, http.StatusNotFound},
		{http.MethodGet, "/v1/models/other", "", http.StatusNotFound},
		{http.MethodPost, "/v1/audio/speech", "{}", http.StatusNotFound},
		{http.MethodGet, chatRoute, "", http.StatusMethodNotAllowed},
	} {
		response := s.Do(t, c.method, c.path, c.body)
		assert.Equal(t, c.status, response.Status, c.path)
		assert.EqualValues(t, c.status, response.Get("error.code").Int(), c.path)
	}
}

// plainWriter hides every optional method of a ResponseWriter.
type plainWriter struct{ http.ResponseWriter }

func TestKeysGuardAllButProbesAndStayOutOfTheLog(t *testing.T) {
	t.Parallel()
	var log strings.Builder
	s := apitest.Start(t, apitest.Options{API: openai.Config{
		APIKeys: []string{"secret-1", "secret-2"}, Logger: slog.New(slog.NewJSONHandler(&log, nil)),
	}})
	call := func(method, path, authorization, body string) int {
		request, response := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
		request.Header.Set("Authorization", authorization)
		s.Config.Handler.ServeHTTP(plainWriter{response}, request)
		return response.Code
	}

	for _, path := range []string{"/health", "/ping", "/metrics"} {
		assert.Equal(t, http.StatusOK, call(http.MethodGet, path, "", ""), path)
	}
	assert.Empty(t, log.String())

	assert.Equal(t, http.StatusOK, call(http.MethodPost, textRoute+"?key=secret-1", "Bearer secret-1", `{"prompt":"secret"}`))
	assert.JSONEq(t, `["POST","/v1/completions",200,6,16]`, gjson.Get(log.String(), "[method,path,status,prompt_tokens,completion_tokens]").Raw)
	assert.Equal(t, http.StatusBadRequest, call(http.MethodPost, textRoute, "bearer secret-2", `{"prompt":["a",{"secret":1}]}`))
	assert.Equal(t, 2, strings.Count(log.String(), "\n"))

	for _, path := range []string{textRoute, chatRoute, "/v1/models", "/v1/models/tiny", "/tokenize", "/detokenize", "/version", "/other"} {
		for _, authorization := range []string{"", "Bearer", "Bearer secret-", "Bearer secret-12", "Basic secret-1", "secret-1"} {
			assert.Equal(t, http.StatusUnauthorized, call(http.MethodPost, path, authorization, "{}"), "%s %s", path, authorization)
		}
	}
	assert.NotContains(t, log.String(), "secret")
}

func TestStoredIDsStayOutOfTheLog(t *testing.T) {
	t.Parallel()
	var log strings.Builder
	s := apitest.Start(t, apitest.Options{API: openai.Config{Logger: slog.New(slog.NewJSONHandler(&log, nil))}})
	call := func(method, path, body string) gjson.Result {
		response := httptest.NewRecorder()
		s.Config.Handler.ServeHTTP(response, httptest.NewRequest(method, path, strings.NewReader(body)))
		return gjson.Parse(response.Body.String())
	}
	created := call(http.MethodPost, responsesRoute, `{"input":"a"}`)
	id, item := created.Get("id").Str, created.Get("output.0.id").Str
	assert.NotContains(t, log.String(), strings.TrimPrefix(id, "resp_"))
	for _, c := range [][3]string{
		{http.MethodGet, "/v1/responses/" + id, `["/v1/responses/{id}",200]`},
		{http.MethodPost, "/v1/responses/" + id, `["/v1/responses/{id}",405]`},
		{http.MethodGet, "/v1/responses/" + id + "/input_items", `["/v1/responses/{id}/input_items",404]`},
		{http.MethodGet, "/responses/" + id, `["/responses/{id}",404]`},
		{http.MethodGet, "/v1/conversations/c/items/" + item, `["/v1/conversations/c/items/{id}",404]`},
		{http.MethodDelete, "/v1/responses/" + id, `["/v1/responses/{id}",200]`},
	} {
		log.Reset()
		call(c[0], c[1], "")
		assert.JSONEq(t, c[2], gjson.Get(log.String(), "[path,status]").Raw)
	}
}

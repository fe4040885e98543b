//go:build e2e && linux && cgo

package test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai"
)

func TestRealGraniteChoosesWhetherToCallATool(t *testing.T) {
	engine, _ := startRealModel(t, "granite", host.Config{Device: "cpu", MaxModelLen: 1024})
	handler, err := openai.NewHandler(engine, openai.Config{Root: "granite"})
	require.NoError(t, err)
	const tools = `[{"type":"function","function":{"name":"get_time","description":"Get the time in a time zone.",
			"parameters":{"type":"object","properties":{"zone":{"type":"string"}},"required":["zone"]}}},
		{"type":"function","function":{"name":"get_weather","description":"Get the current weather in a city.",%s
			"parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}}}]`
	const question = `{"role":"user","content":"What is the weather in Lisbon?"}`
	ask := func(messages, strict, fields string) gjson.Result {
		body := fmt.Sprintf(`{"temperature":0,"max_tokens":64,%s"messages":[%s],"tools":`+tools+"}", fields, messages, strict)
		request, response := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/chat/completions", strings.NewReader(body)), httptest.NewRecorder()
		handler.ServeHTTP(response, request)
		require.Equal(t, http.StatusOK, response.Code, response.Body.String())
		choice := gjson.Get(response.Body.String(), "choices.0")
		t.Log(choice.Get("message").Raw)
		return choice
	}
	checkCall := func(choice gjson.Result) {
		assert.JSONEq(t, `["tool_calls",null,["get_weather"]]`, choice.Get("[finish_reason,message.content,message.tool_calls.#.function.name]").Raw)
		assert.JSONEq(t, `{"city":"Lisbon"}`, choice.Get("message.tool_calls.0.function.arguments").Str)
	}

	first := ask(question, "", `"tool_choice":"auto",`)
	checkCall(first)
	checkCall(ask(question, `"strict":true,`, ""))
	checkCall(ask(question, "", `"tool_choice":"required",`))

	answer := ask(fmt.Sprintf(`%s,%s,{"role":"tool","tool_call_id":%s,"content":"Lisbon: 23 degrees and sunny"}`,
		question, first.Get("message").Raw, first.Get("message.tool_calls.0.id").Raw), "", "")
	assert.False(t, answer.Get("message.tool_calls").Exists())
	assert.Contains(t, answer.Get("message.content").Str, "23")
}

package openai_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// The plugin replaces a token that the grammar bars with the next that it allows.
func TestStructuredOutput(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{
		Engine: host.Config{MaxModelLen: 1024, ChatTemplate: apitest.AgentTemplate},
		API:    openai.Config{ReasoningParser: "qwen3"},
		Script: scripted.Script{Replies: replies{
			1: apitest.Say("aaaaaaaa"), 2: apitest.Say(`["c":"rea"}`), 3: apitest.Say("<think>Hm</think>aaaa"),
			4: apitest.Say(`<tool_call>{"name":"paint","arguments":{"c":"rea"}}</tool_call><tool_call>{"name":"sand","arguments":{"c":7}}</tool_call>`),
			5: apitest.Say(`<think>Hm</think><tool_call>{"name":"paint","arguments":{"c":"rea"}}</tool_call>`),
		}},
	})
	const direct = hi + `,"chat_template_kwargs":{"enable_thinking":false},"max_tokens":200`
	const schema = `{"type":"object","properties":{"c":{"$ref":"#/$defs/C"}},"required":["c"],"$defs":{"C":{"enum":["red"]}}}`
	const tools = `"tools":[{"type":"function","function":{"name":"paint","parameters":` + schema + `}},
		{"type":"function","function":{"name":"sand","parameters":{"properties":{"c":{"$ref":"#/$defs/C"}},"$defs":{"C":{"type":"integer"}}}}}]`

	t.Run("every spelling", func(t *testing.T) {
		for fields, want := range map[string]string{
			`"seed":1,"structured_outputs":{"regex":"x{3}"}`:                                                       "xxx",
			`"seed":1,"guided_regex":"x{3}"`:                                                                       "xxx",
			`"seed":1,"structured_outputs":{"choice":["yes","no"],"json":null}`:                                    "no",
			`"seed":1,"guided_choice":["yes","no"]`:                                                                "no",
			`"seed":2,"response_format":{"type":"json_object"}`:                                                    `{"c":"rea"}`,
			`"seed":2,"structured_outputs":{"json_object":true}`:                                                   `{"c":"rea"}`,
			`"seed":2,"response_format":{"type":"json_schema","json_schema":{"name":"c","schema":` + schema + `}}`: `{"c":"red"}`,
			`"seed":2,"structured_outputs":{"json":` + schema + `}`:                                                `{"c":"red"}`,
			`"seed":2,"guided_json":` + toJSON(t, schema):                                                          `{"c":"red"}`,
		} {
			assert.Equal(t, want, s.Post(t, chatRoute, `{`+direct+`,`+fields+`}`).Get("choices.0.message.content").Str, fields)
			assert.Equal(t, want, joined(s.Stream(t, textRoute, `{"prompt":"a",`+fields+`}`), "choices.0.text"), fields)
		}
	})
	t.Run("after the thinking", func(t *testing.T) {
		assert.JSONEq(t, `["Hm","xxx"]`, s.Post(t, chatRoute, `{`+hi+`,"seed":3,"guided_regex":"x{3}"}`).Get("choices.0.message.[reasoning,content]").Raw)
	})
	t.Run("required calls keep each tool's definitions", func(t *testing.T) {
		assert.JSONEq(t, `["tool_calls",null,[{"name":"paint","arguments":"{\"c\":\"red\"}"},{"name":"sand","arguments":"{\"c\":7}"}]]`,
			s.Post(t, chatRoute, `{`+direct+`,`+tools+`,"seed":4,"tool_choice":"required"}`).Get("choices.0.[finish_reason,message.content,message.tool_calls.#.function]").Raw)
	})
	t.Run("a named call", func(t *testing.T) {
		events := s.Stream(t, chatRoute, `{`+hi+`,`+tools+`,"seed":5,"tool_choice":{"type":"function","function":{"name":"paint"}}}`)
		assert.Equal(t, `{"c":"red"}`, joined(events, "choices.0.delta.tool_calls.0.function.arguments"))
		assert.Equal(t, "stop", joined(events, "choices.0.finish_reason"))
	})
	t.Run("errors name the client's field", func(t *testing.T) {
		const unenforceable = `{"type":"object","properties":{"a":{"type":"array","contains":{}}}}`
		for fields, param := range map[string]string{
			`"response_format":{"type":"xml"}`:                                                                "response_format.type",
			`"response_format":{"type":"json_schema"}`:                                                        "response_format.json_schema.schema",
			`"response_format":{"type":"json_schema","json_schema":{"schema":` + unenforceable + `}}`:         "response_format",
			`"structured_outputs":{"grammar":"root ::= x"}`:                                                   "structured_outputs.grammar",
			`"structured_outputs":{"choice":[]}`:                                                              "structured_outputs.choice",
			`"structured_outputs":{"jsno":{}}`:                                                                "structured_outputs",
			`"guided_grammar":"root ::= x"`:                                                                   "guided_grammar",
			`"guided_choice":[""],"ignore_eos":true`:                                                          "guided_choice",
			`"guided_choice":["a"],"min_tokens":2,"stop_token_ids":[100]`:                                     "guided_choice",
			`"tool_choice":"required","min_tokens":2,"stop_token_ids":[100],` + tools:                         "tool_choice",
			`"guided_regex":"("`:                                                                              "guided_regex",
			`"guided_regex":"a","response_format":{"type":"json_object"}`:                                     "guided_regex",
			`"tool_choice":"required","tools":[{"function":{"name":"f","parameters":` + unenforceable + `}}]`: "tools",
		} {
			refused(t, s, chatRoute, `{`+direct+`,`+fields+`}`, param)
		}
	})
}

func TestAConstraintDoesNotWaitForAModelThatNeverThinks(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{ReasoningParser: "qwen3"}})
	assert.JSONEq(t, `{"role":"assistant","content":"xxx","refusal":null,"reasoning":null}`, s.Post(t, chatRoute, `{`+hi+`,"guided_regex":"x{3}"}`).Get("choices.0.message").Raw)
}

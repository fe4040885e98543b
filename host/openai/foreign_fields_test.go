package openai_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
)

func TestNoFieldThatChangesTheAnswerIsIgnored(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{})
	for field, value := range map[string]string{
		"mirostat": "2", "typical_p": "0.9", "dry_multiplier": "0.8", "n_probs": "3", "repeat_penalty": "0", "n_predict": "0",
		"repetition_detection": `{"max_pattern_size":4}`, "logprob_token_ids": "[5]", "watermarking": "true", "return_prompt_text": "true",
		"moderation": `{"model":"m"}`, "cache_salt": `"` + strings.Repeat("a", 1025) + `"`, "request_id": `"a\nb"`,
	} {
		assert.Contains(t, refused(t, s, chatRoute, `{`+hi+`,"`+field+`":`+value+`}`, field), field)
	}
	s.Post(t, chatRoute, `{`+hi+`,"grammar":"","mirostat":0,"typical_p":1.0,"top_n_sigma":-1.0,"lora":[],"watermarking":false,"cache_salt":"`+strings.Repeat("a", 1024)+`"}`)

	refused(t, s, chatRoute, `{`+hi+`,"response_format":{"type":"text","schema":{}}}`, "response_format.schema")
	const schema = `{"enum":["fig"]}`
	for _, fields := range []string{
		`"json_schema":` + schema,
		`"response_format":{"type":"json_object","schema":` + schema + `}`,
		`"response_format":{"type":"json_schema","schema":` + schema + `}`,
		`"response_format":{"type":"json_object","json_schema":{"schema":` + schema + `}}`,
	} {
		assert.JSONEq(t, `"fig"`, s.Post(t, chatRoute, `{`+hi+`,`+fields+`}`).Get("choices.0.message.content").Str, fields)
	}

	for fields, want := range map[string]int{`"n_predict":3`: 3, `"n_predict":3,"max_tokens":2`: 2, `"n_predict":-1`: 63, `"n_predict":-1,"echo":true`: 63} {
		assert.EqualValues(t, want, s.Post(t, textRoute, `{"prompt":"a",`+fields+`}`).Get("usage.completion_tokens").Int(), fields)
	}

	named := s.Post(t, textRoute, `{"prompt":"a","request_id":"job-7"}`)
	assert.Equal(t, "cmpl-job-7", named.Get("id").Str)
	assert.Equal(t, "job-7", named.Header.Get("X-Request-Id"))
	assert.Equal(t, "cmpl-h", s.Do(t, http.MethodPost, textRoute, `{"prompt":"a","request_id":"job-7"}`, "X-Request-Id", "h").Get("id").Str)
}

func TestToolsThatTheModelWouldNotSeeAreRefused(t *testing.T) {
	t.Parallel()
	// This template prints tools only within a system message.
	s := apitest.Start(t, apitest.Options{API: openai.Config{ToolCallParser: "hermes"}, Engine: host.Config{
		MaxModelLen: 512, ChatTemplate: `{% for m in messages %}{{ m.content }}{% if m.role == 'system' %}{{ tools | tojson }}{% endif %}{% endfor %}`,
	}})
	for _, fields := range []string{``, `,"tool_choice":"auto"`, `,"response_format":{"type":"json_object"}`} {
		assert.Contains(t, refused(t, s, chatRoute, `{`+hi+`,`+paintTool+fields+`}`, "tools"), "does not show them to the model")
	}
	s.Post(t, chatRoute, `{"messages":[{"role":"system","content":"s"},{"role":"user","content":"u"}],`+paintTool+`,"max_tokens":1}`)
	s.Post(t, chatRoute, `{`+hi+`,`+paintTool+`,"tool_choice":"none","max_tokens":1}`)
	s.Post(t, chatRoute, `{`+hi+`,`+paintTool+`,"tool_choice":"required","max_tokens":1}`)
}

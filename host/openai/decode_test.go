package openai

import (
	"bytes"
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host/openai/internal/reply"
)

func TestRelocateMovesReferencesAndNothingElse(t *testing.T) {
	t.Parallel()
	for schema, want := range map[string]string{
		``: noParameters,
		`{"$schema":"s","$id":"i","properties":{"z":{"$ref":"#"},"a":{"$ref":"other.json"}}}`: `{"type":"object","properties":{"z":{"$ref":"#/t"},"a":{"$ref":"other.json"}}}`,
		`{"$ref":"#/$defs/A","$defs":{"A":{"anyOf":[{"$ref":"#/$defs/A"}, true]}}}`:           `{"$ref":"#/t/$defs/A","$defs":{"A":{"anyOf":[{"$ref":"#/t/$defs/A"},true]}}}`,
		`{"type":"object","properties":{"const":{"$ref":"#"},"$ref":{"const":{"$ref":"#"}}}}`: `{"type":"object","properties":{"const":{"$ref":"#/t"},"$ref":{"const":{"$ref":"#"}}}}`,
	} {
		assert.Equal(t, want, string(relocate(gjson.Parse(schema), "#/t")))
	}
}

func FuzzDecodeRequest(f *testing.F) {
	for _, seed := range []string{
		`{"prompt":[[1,2],"a"],"n":2,"echo":true,"max_tokens":0,"logprobs":1,"stop":["a"],"logit_bias":{"1":-1.5e1},"seed":-1,"bad_words":[]}`,
		`{"prompt":"\ud83d\u00e9","structured_outputs":{"json":"{\"type\":\"string\"}"},"stream":true,"stream_options":{"include_usage":true}}`,
		`{"messages":[{"role":"user","content":[{"type":"text","text":"a"}]},{"role":"assistant","content":null,"reasoning":"r",
			"tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"a\":1}"}}]}],"chat_template_kwargs":{"a":[1]},"reasoning_effort":"none",
			"tools":[{"type":"function","function":{"name":"f","parameters":{"anyOf":[{"$ref":"#/$defs/a"}],"$defs":{"a":{"enum":[1]}}}}}],"tool_choice":"required"}`,
		`{"messages":[{"role":"tool","tool_call_id":"1"}],"response_format":{"type":"json_schema","json_schema":{"schema":{}}},"logprobs":true,"top_logprobs":1e1}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		accepted := func(err error) bool {
			if err != nil {
				require.Equal(t, http.StatusBadRequest, toAPIError(err).status, err)
				require.Less(t, len(err.Error()), 1000)
			}
			return err == nil
		}
		valid := func(parts ...json.RawMessage) {
			for _, part := range parts {
				require.True(t, len(part) == 0 || json.Valid(part), "%s", part)
			}
		}
		bounded := func(o options, prompts int) {
			require.True(t, o.params.N >= 1 && prompts >= 1 && o.params.N*prompts <= maxSamples && o.params.MaxTokens >= 0)
			if c := o.params.Constraint; c != nil {
				valid(c.JSONSchema)
			}
		}

		body, err := parseBody(string(data), maxChatValues)
		if !accepted(err) {
			return
		}
		valid(bytes.TrimPrefix(data, []byte("\ufeff")))
		parsed := body.err()
		var text textRequest
		if text.decode(body); accepted(body.err()) {
			bounded(text.options, len(text.prompts))
		}
		body.fault = parsed
		var r chatRequest
		if r.decode(body, reply.Tagged, nil); accepted(body.err()) {
			bounded(r.options, 1)
			require.NotEmpty(t, r.chat.Messages)
			valid(r.chat.Tools, r.chat.TemplateArgs, r.chat.Messages[0].Extra)
		}
		body.fault = parsed
		require.NotNil(t, decodeTokenize(body, nil))
		accepted(body.err())
	})
}

package openai

import (
	"bytes"
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

func FuzzDecodeRequest(f *testing.F) {
	for _, seed := range []string{
		`{"prompt":[[1,2],"a"],"n":2,"echo":true,"max_tokens":0,"logprobs":1,"stop":["a"],"logit_bias":{"1":-1.5e1},"seed":-1,"bad_words":[]}`,
		`{"prompt":"\ud83d\u00e9","structured_outputs":{"json":"{\"type\":\"string\"}"},"stream":true,"stream_options":{"include_usage":true}}`,
		`{"messages":[{"role":"user","content":[{"type":"text","text":"a"}]},{"role":"assistant","content":null,"reasoning":"r",
			"tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"a\":1}"}}]}],"chat_template_kwargs":{"a":[1]},"reasoning_effort":"none","thinking_token_budget":0,
			"tools":[{"type":"function","function":{"name":"f","parameters":{"anyOf":[{"$ref":"#/$defs/a"}],"$defs":{"a":{"enum":[1]}}}}}],"tool_choice":"required"}`,
		`{"prompt":"a","bad_words":["b"],"top_k":"5","structural_tag":{"triggers":["<"],"structures":[{"begin":"<f>","schema":{},"end":"."}]}}`,
		`{"messages":[{"role":"critic"}],"echo":1,"grammar":"","tool_choice":{"type":"allowed_tools","allowed_tools":{"mode":"auto","tools":[{"function":{"name":"f"}}]}}}`,
		`{"messages":[{"role":"tool","tool_call_id":"1"}],"response_format":{"type":"json_schema","json_schema":{"schema":{}}},"logprobs":true,"top_logprobs":1e1}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		accepted := func(err error) bool {
			if err != nil {
				require.Equal(t, http.StatusBadRequest, httpapi.AsError(err).Status, err)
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

		// A body keeps its first fault, so each decoder gets its own.
		decodes := func(decode func(httpapi.Object)) bool {
			body, err := httpapi.ParseBody(string(data), httpapi.MaxChatValues)
			if !accepted(err) {
				return false
			}
			valid(bytes.TrimPrefix(data, []byte("\ufeff")))
			decode(body)
			return accepted(body.Err())
		}
		var text textRequest
		if decodes(text.decode) {
			bounded(text.options, len(text.prompts))
		}
		var r chatRequest
		if decodes(r.decode) {
			bounded(r.options, 1)
			require.NotEmpty(t, r.turn.Messages)
			chat, err := new(turn.Model).Chat(t.Context(), r.turn.Conversation)
			require.NoError(t, err)
			valid(chat.Tools, chat.TemplateArgs, chat.Messages[0].Extra)
		}
		decodes(func(body httpapi.Object) {
			prompt, conversation := decodeTokenize(body)
			require.True(t, prompt != nil || len(conversation.Messages) > 0 || body.Err() != nil)
		})
	})
}

func TestArgumentsThatSpanStepsNameTheirCallOnlyByIndex(t *testing.T) {
	t.Parallel()
	f, begun := chatEncoder{chatRequest: &chatRequest{}}, 0
	delta := func(step ...turn.Event) string {
		data, err := json.Marshal(f.delta(step, &begun))
		require.NoError(t, err)
		return string(data)
	}
	start := func(id string) turn.Event {
		return turn.Event{Kind: turn.CallStart, Call: turn.Call{ID: id, Name: "f"}}
	}
	require.JSONEq(t, `{"tool_calls":[{"index":0,"id":"a","type":"function","function":{"name":"f","arguments":"{"}}]}`,
		delta(start("a"), turn.Event{Kind: turn.CallArguments, Text: "{"}))
	require.JSONEq(t, `{"tool_calls":[{"index":0,"function":{"arguments":"}"}},{"index":1,"id":"b","type":"function","function":{"name":"f","arguments":""}}]}`,
		delta(turn.Event{Kind: turn.CallArguments, Text: "}"}, turn.Event{Kind: turn.CallEnd}, start("b")))
}

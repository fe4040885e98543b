package openai

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

func FuzzDecodeResponse(f *testing.F) {
	f.Add(`{"input":"a","instructions":"b","previous_response_id":"r","max_output_tokens":3,"text":{"format":{"type":"json_schema","schema":{}}},
		"include":["message.output_text.logprobs"],"reasoning":{"effort":"low"},"metadata":{"a":"b"},"store":false}`)
	f.Add(`{"input":[{"role":"developer","content":[{"type":"input_text","text":"a"}]},{"type":"reasoning","summary":[{"text":"s"}]},{"type":"item_reference","id":"i"},
		{"type":"function_call","call_id":"1","namespace":"n","name":"f","arguments":"{\"a\":1}"},{"type":"function_call_output","call_id":"1","output":"o"}],
		"tools":[{"type":"namespace","name":"n","tools":[{"type":"function","name":"f","parameters":{}}]},{"type":"web_search","external_web_access":false}],
		"tool_choice":{"type":"allowed_tools","mode":"required","tools":[{"type":"function","namespace":"n","name":"f"}]}}`)
	store, item := newResponseStore(DefaultRequestMemory), outputItem{kind: turn.CallStart, id: "i", text: `{"a`, function: functionName{name: "f"}}
	store.add(&storedResponse{response: &response{ID: "r", Output: []outputItem{item}}, conversation: newLink(nil, []string{item.asInput()})})
	decode := func(text string, r *responseRequest) error {
		body, err := httpapi.ParseBody(text, httpapi.MaxChatValues)
		if err != nil {
			return err
		}
		if r.decode(body); body.Err() != nil {
			return body.Err()
		}
		_, items, err := r.input.resolve(store)
		if err != nil {
			return err
		}
		return r.input.decode(items, &r.turn.Conversation)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var r responseRequest
		if err := decode(text, &r); err != nil {
			require.Contains(t, []int{http.StatusBadRequest, http.StatusNotFound}, httpapi.AsError(err).Status, err)
			require.Less(t, len(err.Error()), 1000)
			return
		}
		var model turn.Model
		r.turn.Messages = model.Arrange(r.turn.Messages)
		chat, err := model.Chat(t.Context(), r.turn.Conversation)
		require.NoError(t, err)
		require.NotEmpty(t, chat.Messages)
		require.True(t, len(chat.Tools) == 0 || json.Valid(chat.Tools))
		_, err = json.Marshal(newResponseEncoder(&r, vocabulary{}).response)
		require.NoError(t, err)
	})
}

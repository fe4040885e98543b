package anthropic

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

func FuzzDecodeMessages(f *testing.F) {
	f.Add(`{"max_tokens":9,"system":[{"type":"text","text":"s"}],"stop_sequences":["a"],"thinking":{"type":"enabled","budget_tokens":1024},
		"output_config":{"format":{"type":"json_schema","schema":{}}},"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]}`)
	f.Add(`{"max_tokens":1,"thinking":{"type":"adaptive"},"tools":[{"name":"f","input_schema":{},"defer_loading":true,"input_examples":[{}]}],"tool_choice":{"type":"tool","name":"f"},
		"context_management":{"edits":[{"type":"clear_thinking_20251015","keep":"all"}]},"messages":[
		{"role":"assistant","content":[{"type":"thinking","thinking":"","signature":"belay:SG0="},{"type":"tool_use","id":"1","name":"f","input":{"a":1}}]},
		{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","is_error":true,"content":[{"type":"tool_reference","tool_name":"f"}]}]},
		{"role":"system","content":[{"type":"tool_addition","tool":{"type":"tool_definition","definition":{"name":"g","input_schema":{}}}}]}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		r := request{generates: true, spellings: httpapi.Spellings{}}
		r.turn.TemplateArgs = turn.TemplateArgs{}
		body, err := httpapi.ParseBody(text, httpapi.MaxChatValues)
		if err == nil {
			r.decode(body)
			err = body.Err()
		}
		if err != nil {
			require.Equal(t, http.StatusBadRequest, httpapi.AsError(err).Status, err)
			require.Less(t, len(err.Error()), 1000)
			return
		}
		var model turn.Model
		r.turn.Messages = model.Arrange(r.turn.Messages)
		chat, err := model.Chat(t.Context(), r.turn.Conversation)
		require.NoError(t, err)
		require.True(t, len(chat.Messages) > 0 && r.turn.Params.MaxTokens > 0)
		for _, part := range []json.RawMessage{chat.Tools, chat.TemplateArgs, httpapi.Or(r.turn.Params.Constraint, host.Constraint{}).JSONSchema} {
			require.True(t, len(part) == 0 || json.Valid(part), "%s", part)
		}
	})
}

func TestABrokenCallIsNeverOfferedToBeRun(t *testing.T) {
	t.Parallel()
	answer := turn.Answer{Blocks: []turn.Block{{Kind: turn.CallStart, Call: turn.Call{Name: "f", Arguments: `{"a":`}, Broken: true}}}
	answer.Output.FinishReason = turn.FinishCalls
	message := new(encoder).whole(&answer)
	require.Equal(t, []object{{"type": "text", "text": `f({"a":`}}, message["content"])
	require.Equal(t, "end_turn", message["stop_reason"])
}

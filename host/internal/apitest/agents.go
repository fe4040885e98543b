package apitest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// Unscripted holds the fields of a request whose reply is a function of its prompt.
const Unscripted = `"seed":99`

// Events sends body with "stream" set, checks that each event is named after its
// type, and returns them as a JSON array.
func (s *Server) Events(t *testing.T, path, body string) gjson.Result {
	t.Helper()
	response := s.Post(t, path, `{"stream":true,`+body[1:])
	require.Equal(t, "text/event-stream; charset=utf-8", response.Header.Get("Content-Type"))
	var events []string
	for event := range strings.SplitSeq(strings.TrimSuffix(response.Body, "\n\n"), "\n\n") {
		name, data, _ := strings.Cut(event, "\ndata: ")
		require.True(t, gjson.Valid(data) && name == "event: "+gjson.Get(data, "type").Str, event)
		events = append(events, data)
	}
	return gjson.Parse("[" + strings.Join(events, ",") + "]")
}

// AssertPromptOf checks that an [Unscripted] reply of 8 tokens came from the same
// prompt as a chat completion with the given fields has.
func (s *Server) AssertPromptOf(t *testing.T, chat, reply string, promptTokens int64) {
	t.Helper()
	want := s.Post(t, "/v1/chat/completions", `{"max_tokens":8,`+Unscripted+`,`+chat+`}`)
	require.NotEmpty(t, reply)
	assert.Equal(t, want.Get("usage.prompt_tokens").Int(), promptTokens, chat)
	assert.Equal(t, want.Get("choices.0.message.content").Str, reply, chat)
}

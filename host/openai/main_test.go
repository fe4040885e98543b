package openai_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

const (
	textRoute = "/v1/completions"
	chatRoute = "/v1/chat/completions"
	// hi is a conversation of 21 tokens under the fixture's ChatML template.
	hi = `"messages":[{"role":"user","content":"hi"}]`
)

type replies = map[uint64][]int32

func TestMain(m *testing.M) {
	scripted.ServeIfPlugin()
	m.Run()
}

// joined concatenates the strings at a path within each event.
func joined(events gjson.Result, path string) string {
	var text strings.Builder
	for _, event := range events.Array() {
		text.WriteString(event.Get(path).Str)
	}
	return text.String()
}

func toJSON(t *testing.T, value any) string {
	data, err := json.Marshal(value)
	require.NoError(t, err)
	return string(data)
}

// repeated returns a JSON array of n items.
func repeated(item string, n int) string {
	return "[" + strings.Repeat(item+",", n-1) + item + "]"
}

// refused checks that a request gets a 400 that names param, and returns the message.
func refused(t *testing.T, s *apitest.Server, path, body, param string) string {
	t.Helper()
	response := s.Do(t, http.MethodPost, path, body)
	quoted := body[:min(len(body), 200)]
	assert.Equal(t, http.StatusBadRequest, response.Status, quoted)
	assert.JSONEq(t, `["BadRequestError",400]`, response.Get("[error.type,error.code]").Raw, quoted)
	assert.Equal(t, param, response.Get("error.param").Str, "%s: %s", quoted, response.Body)
	return response.Get("error.message").Str
}

// rendered returns the prompt that a chat request makes.
func rendered(t *testing.T, s *apitest.Server, body string) string {
	t.Helper()
	tokens := s.Post(t, "/tokenize", body).Get("tokens").Raw
	return s.Post(t, "/detokenize", `{"tokens":`+tokens+`}`).Get("prompt").Str
}

// Package apitest runs the HTTP API on the scripted plugin, for tests. TestMain
// must call [scripted.ServeIfPlugin].
package apitest

import (
	"cmp"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// Options describes a server. Its model is called "tiny" by default.
type Options struct {
	Script scripted.Script
	Engine host.Config
	API    openai.Config
	// Pieces lists tokens of several bytes, which only a script can produce.
	Pieces []string
	// Special lists further special tokens, whose ids follow those of Pieces.
	Special []string
	// AddBOS has the tokenizer add BOS, and leaves it without a chat template.
	AddBOS bool
	// Files holds further files of the checkpoint.
	Files map[string]string
	// Tune changes the server before it starts.
	Tune func(*httptest.Server)
}

// Server is a running server, which lasts as long as the test.
type Server struct {
	*httptest.Server
	Engine *host.Engine
}

// Start starts a server on a loopback port.
func Start(t *testing.T, o Options) *Server {
	t.Helper()
	o.Engine.Model, o.Engine.Device, o.Engine.AdditionalConfig = writeModel(t, o), "cpu", o.Script.String()
	o.Engine.Plugins.CPUCommand = scripted.Command(t)
	engine, err := host.New(t.Context(), o.Engine)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })

	if o.API.ModelNames == nil {
		o.API.ModelNames = []string{"tiny"}
	}
	handler, err := openai.NewHandler(engine, o.API)
	require.NoError(t, err)
	server := httptest.NewUnstartedServer(nil)
	server.Config = openai.NewServer(handler, nil)
	if o.Tune != nil {
		o.Tune(server)
	}
	server.Start()
	t.Cleanup(server.Close)
	return &Server{server, engine}
}

// Response is a response that has been read to its end.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// Get returns the part of a JSON body at a gjson path.
func (r Response) Get(path string) gjson.Result { return gjson.Get(r.Body, path) }

// Do sends a request with the given header names and values.
func (s *Server) Do(t *testing.T, method, path, body string, header ...string) Response {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, s.URL+path, strings.NewReader(body))
	require.NoError(t, err)
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	response, err := s.Client().Do(request)
	require.NoError(t, err)
	data, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	return Response{response.StatusCode, response.Header, string(data)}
}

// Post sends a request that must succeed.
func (s *Server) Post(t *testing.T, path, body string) Response {
	t.Helper()
	response := s.Do(t, http.MethodPost, path, body)
	require.Equal(t, http.StatusOK, response.Status, response.Body)
	return response
}

// Stream sends body with "stream" set, checks the framing of the events, and
// returns them as a JSON array.
func (s *Server) Stream(t *testing.T, path, body string) gjson.Result {
	t.Helper()
	response := s.Post(t, path, `{"stream":true,`+body[1:])
	require.Equal(t, "text/event-stream; charset=utf-8", response.Header.Get("Content-Type"))
	text, done := strings.CutSuffix(response.Body, "\n\ndata: [DONE]\n\n")
	require.True(t, done, response.Body)
	var events []string
	for event := range strings.SplitSeq(text, "\n\n") {
		data, framed := strings.CutPrefix(event, "data: ")
		require.True(t, framed && data[0] == '{' && gjson.Valid(data) && !strings.ContainsAny(data, "\r\n"), event)
		events = append(events, data)
	}
	return gjson.Parse("[" + strings.Join(events, ",") + "]")
}

func readFile(t testing.TB, path string) []byte {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

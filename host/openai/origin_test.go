package openai_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
)

func TestAForeignPageCannotUseAServerWithoutAKey(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{AllowedOrigins: []string{"https://Chat.example/"}}})
	for name, c := range map[string]struct {
		header []string
		status int
	}{
		"no browser":                 {nil, 200},
		"no browser, behind a proxy": {[]string{"Host", "llm.example"}, 200},
		"Node's fetch":               {[]string{"Host", "llm.example", "Sec-Fetch-Mode", "cors"}, 200},
		"the server's own page":      {[]string{"Origin", s.URL, "Sec-Fetch-Site", "same-origin"}, 200},
		"the same, by name":          {[]string{"Host", "localhost:8000", "Origin", "http://localhost:8000"}, 200},
		"the same, over IPv6":        {[]string{"Host", "[::1]:8000", "Origin", "http://[::1]:8000"}, 200},
		"a listed page":              {[]string{"Origin", "https://chat.example", "Sec-Fetch-Site", "cross-site"}, 200},
		"a listed proxy":             {[]string{"Host", "chat.example", "Sec-Fetch-Site", "same-origin"}, 200},
		"a foreign page":             {[]string{"Origin", "https://other.example", "Sec-Fetch-Site", "cross-site"}, 403},
		"the same, over HTTP":        {[]string{"Origin", "http://other.example"}, 403},
		"another port":               {[]string{"Origin", "http://127.0.0.1:1", "Sec-Fetch-Site", "same-site"}, 403},
		"a sandboxed page":           {[]string{"Origin", "null"}, 403},
		"a form without an origin":   {[]string{"Sec-Fetch-Site", "cross-site"}, 403},
		"a name pointed at loopback": {[]string{"Host", "other.example:8000", "Origin", "http://other.example:8000"}, 403},
	} {
		response := s.Do(t, http.MethodPost, textRoute, `{"prompt":"a","max_tokens":1}`, append(c.header, "Content-Type", "text/plain")...)
		assert.Equal(t, c.status, response.Status, name)
		if c.status == http.StatusForbidden {
			assert.Contains(t, response.Body, "--allowed-origins", name)
			assert.Empty(t, response.Header.Get("Access-Control-Allow-Origin"), name)
		}
	}
	assert.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, "/v1/models", "", "Sec-Fetch-Site", "cross-site").Status, "a link")
}

func TestAListedOriginGetsItsPreflightWithoutTheKey(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{APIKeys: []string{"k"}, AllowedOrigins: []string{"http://localhost:3000"}}})
	preflight := func(origin string) apitest.Response {
		return s.Do(t, http.MethodOptions, chatRoute, "", "Origin", origin, "Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "authorization")
	}
	listed := preflight("http://localhost:3000")
	assert.Equal(t, http.StatusOK, listed.Status)
	assert.Equal(t, "http://localhost:3000", listed.Header.Get("Access-Control-Allow-Origin"))
	assert.Equal(t, "authorization", listed.Header.Get("Access-Control-Allow-Headers"))
	assert.Equal(t, http.StatusUnauthorized, preflight("http://other.example").Status)

	post := func(header ...string) int {
		return s.Do(t, http.MethodPost, textRoute, `{"prompt":"a"}`, header...).Status
	}
	assert.Equal(t, http.StatusUnauthorized, post("Origin", "http://localhost:3000"))
	assert.Equal(t, http.StatusOK, post("Origin", "app://desktop", "Authorization", "Bearer k"))
}

func TestAPreflightKeepsToTheListedMethodsAndHeaders(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{
		AllowedOrigins: []string{"*"}, AllowedMethods: []string{"POST"}, AllowedHeaders: []string{"Authorization"}, AllowCredentials: true,
	}})
	for _, c := range []struct{ method, headers, refusal string }{
		{"POST", "authorization, content-type", ""},
		{"DELETE", "", "--allowed-methods"},
		{"POST", "authorization,x-trace", "--allowed-headers"},
	} {
		response := s.Do(t, http.MethodOptions, chatRoute, "", "Origin", "http://a.example", "Access-Control-Request-Method", c.method, "Access-Control-Request-Headers", c.headers)
		assert.Equal(t, c.refusal == "", response.Status == http.StatusOK, c)
		assert.Contains(t, response.Body, c.refusal)
		assert.Equal(t, "true", response.Header.Get("Access-Control-Allow-Credentials"))
	}
	assert.ErrorContains(t, openai.Config{AllowedMethods: []string{"GET,POST"}}.Validate(), "--allowed-methods")
}

package web_test

import (
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestMain(m *testing.M) {
	scripted.ServeIfPlugin()
	m.Run()
}

func TestThePageNeedsNoKeyAndAllowsOnlyItsOwnCode(t *testing.T) {
	s := apitest.Start(t, apitest.Options{API: openai.Config{APIKeys: []string{"secret"}}})
	page := s.Do(t, http.MethodGet, "/", "")
	require.Equal(t, http.StatusOK, page.Status)
	assert.Equal(t, "text/html; charset=utf-8", page.Header.Get("Content-Type"))
	assert.NotContains(t, page.Body, "tiny", "the model's name needs the key")

	policy := page.Header.Get("Content-Security-Policy")
	assert.Contains(t, policy, "default-src 'none';")
	assert.NotContains(t, policy, "unsafe")
	for _, tag := range []string{"script", "style"} {
		code := regexp.MustCompile(`(?s)<` + tag + `>(.+?)</` + tag).FindStringSubmatch(page.Body)
		require.NotNil(t, code, tag)
		hash := sha256.Sum256([]byte(code[1]))
		assert.Contains(t, policy, tag+"-src 'sha256-"+base64.StdEncoding.EncodeToString(hash[:])+"';")
	}
}

func TestTheViewOfTheEngineIsGuardedLikeTheAPI(t *testing.T) {
	locked := apitest.Start(t, apitest.Options{API: openai.Config{APIKeys: []string{"secret"}}})
	assert.Equal(t, http.StatusUnauthorized, locked.Do(t, http.MethodGet, "/web/engine", "").Status)
	assert.Equal(t, http.StatusOK, locked.Do(t, http.MethodGet, "/web/engine", "", "Authorization", "Bearer secret").Status)

	open := apitest.Start(t, apitest.Options{})
	assert.Equal(t, http.StatusForbidden, open.Do(t, http.MethodGet, "/web/engine", "", "Origin", "http://other.example").Status)
	open.Post(t, "/v1/completions", `{"prompt":"a","max_tokens":5}`)
	view := open.Do(t, http.MethodGet, "/web/engine", "")
	assert.JSONEq(t, `["tiny",64,5,0,false]`, view.Get("[model,context,output_tokens,restarts,stopped]").Raw)
}

func TestAClientThatPostsToTheRootIsToldTheRoutes(t *testing.T) {
	response := apitest.Start(t, apitest.Options{}).Do(t, http.MethodPost, "/", "{}")
	assert.Equal(t, http.StatusNotFound, response.Status)
	assert.Contains(t, response.Get("error.message").Str, "/v1/chat/completions")
}

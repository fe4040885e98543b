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

func TestAServerSleepsAndWakesUpInVLLMsForm(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{Engine: host.Config{EnableSleepMode: true}})
	want := s.Post(t, textRoute, fiveTokens).Get("choices").Raw
	for route, param := range map[string]string{"/sleep?level=0": "level", "/sleep?level=deep": "level", "/sleep?mode=abort": "mode", "/wake_up?tags=weights": "tags"} {
		response := s.Do(t, http.MethodPost, route, "")
		assert.Equal(t, http.StatusBadRequest, response.Status, route)
		assert.Equal(t, param, response.Get("error.param").Str)
	}

	assert.JSONEq(t, `{"status":"sleeping","level":2}`, s.Post(t, "/sleep?level=2&mode=wait", "").Body)
	assert.JSONEq(t, `{"is_sleeping":true}`, s.Do(t, http.MethodGet, "/is_sleeping", "").Body)
	refused := s.Do(t, http.MethodPost, textRoute, fiveTokens)
	assert.Equal(t, http.StatusServiceUnavailable, refused.Status)
	assert.Contains(t, refused.Body, "asleep")
	assert.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, "/health", "").Status)
	s.Post(t, "/tokenize", `{"prompt":"awake"}`)

	assert.JSONEq(t, `{"status":"awake","tags":["weights","kv_cache"]}`, s.Post(t, "/wake_up?tags=weights&tags=kv_cache", "").Body)
	assert.JSONEq(t, `{"is_sleeping":false}`, s.Do(t, http.MethodGet, "/is_sleeping", "").Body)
	assert.Equal(t, want, s.Post(t, textRoute, fiveTokens).Get("choices").Raw)
}

func TestSleepNeedsTheFlagAndTheKey(t *testing.T) {
	t.Parallel()
	plain := apitest.Start(t, apitest.Options{})
	keyed := apitest.Start(t, apitest.Options{Engine: host.Config{EnableSleepMode: true}, API: openai.Config{APIKeys: []string{"key"}}})
	for _, route := range []string{"/sleep", "/wake_up"} {
		response := plain.Do(t, http.MethodPost, route, "")
		assert.Equal(t, http.StatusNotFound, response.Status)
		assert.Contains(t, response.Body, "--enable-sleep-mode")
	}
	for route, method := range map[string]string{"/sleep": "POST", "/wake_up": "POST", "/is_sleeping": "GET", "/reset_prefix_cache": "POST"} {
		assert.Equal(t, http.StatusUnauthorized, keyed.Do(t, method, route, "").Status)
	}
}

func TestNothingFromBeforeAResetIsFoundInThePrefixCache(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{})
	hits := func() bool {
		before := s.Engine.Stats().PrefixHits
		s.Post(t, textRoute, `{"max_tokens":2,"prompt":"`+strings.Repeat("x", 50)+`"}`)
		return s.Engine.Stats().PrefixHits > before
	}
	for range 2 {
		assert.False(t, hits())
		assert.True(t, hits())
		assert.JSONEq(t, `{"success":true}`, s.Post(t, "/reset_prefix_cache", "").Body)
	}
}

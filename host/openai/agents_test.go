package openai_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

// agentRoutes has the fields of a small request to each route of the Responses and Messages APIs.
func agentRoutes() map[string]string {
	return map[string]string{
		responsesRoute:              `"input":"hi","max_output_tokens":1`,
		"/v1/messages":              hi + `,"max_tokens":1`,
		"/v1/messages/count_tokens": hi,
	}
}

func TestTheAgentsRoutesNeedTheKey(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{APIKeys: []string{"key"}}})
	for route, fields := range agentRoutes() {
		status := func(header ...string) int { return s.Do(t, http.MethodPost, route, "{"+fields+"}", header...).Status }
		assert.Equal(t, http.StatusUnauthorized, status(), route)
		assert.Equal(t, http.StatusUnauthorized, status("X-Api-Key", "wrong"), route)
		assert.Equal(t, http.StatusOK, status("Authorization", "Bearer key"), route)
		assert.Equal(t, route != responsesRoute, status("X-Api-Key", "key") == http.StatusOK, route)
	}
	stored := responsesRoute + "/" + s.Do(t, http.MethodPost, responsesRoute, `{"input":"a"}`, "Authorization", "Bearer key").Get("id").Str
	for _, method := range []string{http.MethodGet, http.MethodDelete} {
		assert.Equal(t, http.StatusUnauthorized, s.Do(t, method, stored, "").Status)
		assert.Equal(t, http.StatusOK, s.Do(t, method, stored, "", "Authorization", "Bearer key").Status)
	}
}

func TestTheAgentsRoutesKeepTheLimits(t *testing.T) {
	t.Parallel()
	s := apitest.Start(t, apitest.Options{API: openai.Config{MaxRequestMemory: 16 << 20}})
	for route, fields := range agentRoutes() {
		for _, c := range []struct {
			body, origin string
			status       int
			want         string
		}{
			{padded(fields, 3<<20), "", http.StatusRequestEntityTooLarge, "half of --max-request-memory"},
			{`{` + fields + `,"a":` + repeated("0", 500_000) + `}`, "", http.StatusBadRequest, "limit of 500000 JSON values"},
			{`{` + fields + `,"tools":` + repeated("{}", 1025) + `}`, "", http.StatusBadRequest, "more than 1024 entries"},
			{`{` + fields + `,"model":"other"}`, "", http.StatusNotFound, "does not exist"},
			{`{` + fields + `}`, "http://page.example", http.StatusForbidden, "--allowed-origins"},
		} {
			response := s.Do(t, http.MethodPost, route, c.body, "Origin", c.origin)
			assert.Equal(t, c.status, response.Status, route)
			assert.Contains(t, response.Get("error.message").Str, c.want, route)
		}
	}
	awaitMemory(t, s, none)
}

func TestARunningAgentsRequestHoldsItsTokensButNotItsBody(t *testing.T) {
	t.Parallel()
	for _, route := range []string{responsesRoute, "/v1/messages"} {
		s := apitest.Start(t, apitest.Options{Script: scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Hang}}})
		ctx, leave := context.WithCancel(t.Context())
		request := httptest.NewRequestWithContext(ctx, http.MethodPost, route, strings.NewReader(padded(agentRoutes()[route]+`,"seed":1`, 1<<20)))
		var serving sync.WaitGroup
		serving.Go(func() { s.Config.Handler.ServeHTTP(httptest.NewRecorder(), request) })
		await(t, s, func(s host.Stats) bool { return s.Running == 1 })
		awaitMemory(t, s, func(bytes float64) bool { return bytes > 0 && bytes < 128<<10 })
		leave()
		serving.Wait()
		awaitMemory(t, s, none)
	}
}

package hub

import (
	"bytes"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// inMemory hands requests to a handler without a socket, so that a test can run
// on a fake clock.
type inMemory http.HandlerFunc

func (h inMemory) RoundTrip(r *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	h(recorder, r)
	resp := recorder.Result()
	resp.Request = r
	return resp, nil
}

func TestTheClientWaitsAsLongAsTheHubAsks(t *testing.T) {
	for name, tc := range map[string]struct {
		rateLimit, retryAfter string
		wait                  time.Duration
		wantErr               string
	}{
		"rate limit":      {rateLimit: `"resolvers";r=0;t=20`, retryAfter: "2", wait: 21 * time.Second},
		"whole window":    {rateLimit: `"api"; r=0; t=300`, wait: 301 * time.Second},
		"requests remain": {rateLimit: `"api";r=10;t=200`, retryAfter: "2", wait: 3 * time.Second},
		"retry after":     {retryAfter: "120", wait: 121 * time.Second},
		"too long":        {rateLimit: `"api";r=0;t=3600`, wantErr: "the hub asks for a wait of 1h0m0s"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log bytes.Buffer
				began := time.Now()
				c := newClient(environment{endpoint: &url.URL{Scheme: "http", Host: "127.0.0.1"}}, testRepo, defaultTiming(), slog.New(slog.NewTextHandler(&log, nil)))
				c.http.Transport = inMemory(func(w http.ResponseWriter, _ *http.Request) {
					for key, value := range map[string]string{"RateLimit": tc.rateLimit, "Retry-After": tc.retryAfter, "ETag": commitB, "X-Repo-Commit": commitA} {
						w.Header().Set(key, value)
					}
					if time.Since(began) == 0 {
						w.WriteHeader(http.StatusTooManyRequests)
					}
				})
				_, err := c.stat(t.Context(), "main", configFile)
				assert.Equal(t, tc.wait, time.Since(began))
				if tc.wantErr != "" {
					assertOneLine(t, err, tc.wantErr)
					assert.ErrorIs(t, err, ErrUnavailable)
					return
				}
				require.NoError(t, err)
				assert.Regexp(t, "the hub is limiting requests.* wait="+tc.wait.String(), log.String())
			})
		})
	}
}

func TestAPasswordInTheEndpointIsSentButNeverShown(t *testing.T) {
	const user, password = "alice", "sesame"
	withLogin := func(hub *mockHub, login string) {
		hub.env["HF_ENDPOINT"] = strings.Replace(hub.server.URL, "//", "//"+login+"@", 1)
	}
	hub := newMockHub(t, modelFiles())
	withLogin(hub, user+":"+password)
	hub.setIntercept(func(_ http.ResponseWriter, r *http.Request) bool {
		_, sent, _ := r.BasicAuth()
		assert.Equal(t, password, sent)
		return false
	})
	hub.mustResolve(modelFiles())

	for name, fail := range map[string]func(*mockHub){
		"down":      func(hub *mockHub) { hub.server.Close() },
		"busy":      func(hub *mockHub) { hub.setIntercept(answerStatus(http.StatusBadGateway, "")) },
		"denied":    func(hub *mockHub) { hub.setIntercept(answerStatus(http.StatusUnauthorized, "")) },
		"not a hub": func(hub *mockHub) { hub.setIntercept(answerStatus(http.StatusOK, "")) },
		"redirects": func(hub *mockHub) {
			hub.setIntercept(func(w http.ResponseWriter, r *http.Request) bool {
				http.Redirect(w, r, r.URL.Path, http.StatusFound)
				return true
			})
		},
		"bad escape":      func(hub *mockHub) { withLogin(hub, user+":%"+password) },
		"unescaped slash": func(hub *mockHub) { withLogin(hub, "127.0.0.1:0/"+password) },
	} {
		t.Run(name, func(t *testing.T) {
			hub := newMockHub(t, nil)
			withLogin(hub, user+":"+password)
			fail(hub)
			_, err := hub.resolve()
			require.Error(t, err)
			assert.NotRegexp(t, user+"|"+password+"|127.0.0.1:0", err.Error()+hub.log.String())
		})
	}
}

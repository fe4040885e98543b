package httpapi_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestMain(m *testing.M) {
	scripted.ServeIfPlugin()
	m.Run()
}

// The tests of host/openai cover the rest of this package, through real routes.
func TestAnAPIHasItsOwnKeyHeaderErrorsAndEventNames(t *testing.T) {
	t.Parallel()
	service, err := httpapi.New(apitest.Start(t, apitest.Options{}).Engine, httpapi.Config{ModelNames: []string{"tiny"}, APIKeys: []string{"k"}, MaxRequestMemory: 1 << 20})
	require.NoError(t, err)
	serve := func(x *httpapi.Exchange) error {
		require.NoError(t, x.StartStream(func(e *httpapi.Error) []httpapi.Event { return []httpapi.Event{{Name: "error", Data: e.Message}} }))
		require.NoError(t, x.Send(httpapi.Event{Name: "ping", Data: 1}))
		return httpapi.Errorf(http.StatusInternalServerError, "", "broken")
	}
	mux, status := http.NewServeMux(), func(e *httpapi.Error) any { return e.Status }
	service.Mount(mux, httpapi.API{ErrorBody: status, KeyHeader: "X-Key"}, []httpapi.Route{{Pattern: "/own", Serve: serve}})
	service.Mount(mux, httpapi.API{ErrorBody: status}, []httpapi.Route{{Pattern: "/other", Serve: serve}})

	const stream = "event: ping\ndata: 1\n\nevent: error\ndata: \"broken\"\n\n"
	for _, c := range []struct{ path, header, value, want string }{
		{"/own", "X-Key", "k", stream},
		{"/own", "Authorization", "Bearer k", stream},
		{"/own", "X-Key", "wrong", "401\n"},
		{"/other", "X-Key", "k", "401\n"},
	} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, c.path, nil)
		r.Header.Set(c.header, c.value)
		mux.ServeHTTP(w, r)
		assert.Equal(t, c.want, w.Body.String(), c)
	}
}

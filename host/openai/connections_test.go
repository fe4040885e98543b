package openai_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/apitest"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func limitedServer(t *testing.T, limit int) *apitest.Server {
	return apitest.Start(t, apitest.Options{
		Script: scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Hang}},
		Tune:   func(s *httptest.Server) { s.Listener = openai.LimitConnections(s.Config, s.Listener, limit) },
	})
}

func TestIdleConnectionsGiveWayToNewOnes(t *testing.T) {
	t.Parallel()
	s := limitedServer(t, 8)
	var idle []net.Conn
	for range 8 + 16 + 2 {
		conn, err := net.Dial("tcp", s.Listener.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, conn.Close()) })
		idle = append(idle, conn)
	}
	s.Post(t, textRoute, `{"prompt":"a"}`)
	for _, conn := range idle[:3] {
		_, err := conn.Read(make([]byte, 1))
		assert.ErrorIs(t, err, io.EOF, "the oldest were closed")
	}
}

func TestWithAllConnectionsBusyOnlyProbesAreServed(t *testing.T) {
	t.Parallel()
	s := limitedServer(t, 2)
	for range 2 {
		defer begin(t, s, `{"prompt":"a","seed":1}`)()
	}
	await(t, s, func(s host.Stats) bool { return s.Running+s.Waiting == 2 })
	for range 20 {
		busy := s.Do(t, http.MethodPost, textRoute, `{"prompt":"a"}`)
		assert.Equal(t, http.StatusTooManyRequests, busy.Status)
		assert.Contains(t, busy.Body, "2 connections (--max-connections)")
		assert.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, "/health", "").Status)
	}
}

func TestLargeHeadersGiveTheirPlacesBack(t *testing.T) {
	t.Parallel()
	s, padding := limitedServer(t, 1000), strings.Repeat("a", 40<<10)
	for range 150 {
		conn, err := net.Dial("tcp", s.Listener.Addr().String())
		require.NoError(t, err)
		_, err = io.WriteString(conn, "GET /health HTTP/1.1\r\nX-Padding: "+padding)
		require.NoError(t, errors.Join(err, conn.Close()))
		require.Equal(t, http.StatusOK, s.Do(t, http.MethodGet, "/health", "", "X-Padding", padding).Status)
	}
}

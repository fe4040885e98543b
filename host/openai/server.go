package openai

import (
	"log/slog"
	"net"
	"net/http"

	"github.com/belay-engine/belay/host/internal/httpapi"
)

// NewServer returns a server for handler that bounds the time to send a request
// and to stay idle, but not the time to answer. log may be nil.
func NewServer(handler http.Handler, log *slog.Logger) *http.Server {
	return httpapi.NewServer(handler, log)
}

// LimitConnections returns a listener that keeps server to limit open connections, and
// 16 spare ones. The server must serve it, with any TLS on top.
//
// A connection beyond the limit takes the place of the one that has been idle for
// longest. If all are busy it is a spare one: it may make one GET, such as a health
// probe, and gets a 429 for anything else.
func LimitConnections(server *http.Server, listener net.Listener, limit int) net.Listener {
	return httpapi.LimitConnections(server, listener, limit, httpapi.API{ErrorBody: errorBody})
}

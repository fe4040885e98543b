package openai

import (
	linked "container/list"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	// spareConnections may be open beyond the limit, for long enough to be told of it.
	spareConnections = 16
	// quietTime is how long a connection must have been without a request before it
	// is closed to make room. A younger one may have a request on its way.
	quietTime = time.Second
)

// LimitConnections keeps a server to limit open connections, and 16 spare ones. A
// connection beyond the limit takes the place of the one that has been idle for
// longest. If all are busy it is a spare one: it may make one GET, such as a health
// probe, and gets a 429 for anything else. Call it before the server starts.
func LimitConnections(server *http.Server, limit int) {
	l := &connectionLimit{limit: limit, open: map[net.Conn]*connection{}, closed: make(chan struct{}, 1)}
	handler, connState, connContext := server.Handler, server.ConnState, server.ConnContext
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		if connContext != nil {
			ctx = connContext(ctx, conn)
		}
		return context.WithValue(ctx, spareKey{}, l.admit(conn))
	}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		l.track(conn, state)
		if connState != nil {
			connState(conn, state)
		}
	}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if spare, _ := r.Context().Value(spareKey{}).(bool); spare {
			w.Header().Set("Connection", "close")
			// A slow body must not keep the spare connection from the next client.
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(quietTime))
			if r.Method != http.MethodGet && r.Method != http.MethodHead {
				newExchange(w, r).fail(newError(http.StatusTooManyRequests, "",
					"the server is busy: all its %d connections (--max-connections) have a request. Try again shortly", limit))
				return
			}
		}
		handler.ServeHTTP(w, r)
	})
}

// spareKey is the context key that says whether a connection is beyond the limit.
type spareKey struct{}

type connectionLimit struct {
	limit  int
	closed chan struct{} // holds a signal after a connection has closed

	mu     sync.Mutex
	open   map[net.Conn]*connection
	spares int
	idle   linked.List // of the *connection that have no request, longest idle first
}

type connection struct {
	net.Conn
	spare     bool
	idleSince time.Time
	place     *linked.Element // among the idle, or nil
}

// admit makes room for a new connection, and reports whether it is a spare one.
// While it waits, the server accepts no other.
func (l *connectionLimit) admit(conn net.Conn) (spare bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.open)-l.spares >= l.limit {
		if l.closeIdle() {
			continue
		}
		if spare = l.spares < spareConnections; spare {
			l.spares++
			break
		}
		l.mu.Unlock()
		select {
		case <-l.closed:
		case <-time.After(quietTime / 10):
		}
		l.mu.Lock()
	}
	l.open[conn] = &connection{Conn: conn, spare: spare}
	return spare
}

// closeIdle closes the connection that has been idle for longest, if it is quiet.
func (l *connectionLimit) closeIdle() bool {
	if l.idle.Len() == 0 {
		return false
	}
	c := l.idle.Front().Value.(*connection)
	if time.Since(c.idleSince) < quietTime {
		return false
	}
	l.forget(c)
	socket := c.Conn
	if secure, ok := socket.(*tls.Conn); ok {
		socket = secure.NetConn() // TLS would wait to say goodbye.
	}
	_ = socket.Close() // It has no request to lose.
	return true
}

func (l *connectionLimit) track(conn net.Conn, state http.ConnState) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c, ok := l.open[conn]
	if !ok {
		return
	}
	l.setBusy(c)
	switch state {
	case http.StateNew, http.StateIdle:
		c.idleSince, c.place = time.Now(), l.idle.PushBack(c)
	case http.StateClosed, http.StateHijacked:
		l.forget(c)
		select {
		case l.closed <- struct{}{}:
		default:
		}
	}
}

func (l *connectionLimit) setBusy(c *connection) {
	if c.place != nil {
		l.idle.Remove(c.place)
		c.place = nil
	}
}

func (l *connectionLimit) forget(c *connection) {
	l.setBusy(c)
	delete(l.open, c.Conn)
	if c.spare {
		l.spares--
	}
}

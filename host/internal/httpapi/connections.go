package httpapi

import (
	linked "container/list"
	"context"
	"crypto/tls"
	"errors"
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
	// A header is not yet on any request's account while it arrives. So only
	// maxLargeHeaders connections at a time may read on past largeHeaderBytes of one.
	largeHeaderBytes, maxLargeHeaders = 16 << 10, 128
)

// LimitConnections returns a listener that keeps server to limit open connections, and
// a few spare ones, on which anything but a GET gets a 429 in the shape of api.
func LimitConnections(server *http.Server, listener net.Listener, limit int, api API) net.Listener {
	handler, connState, connContext := server.Handler, server.ConnState, server.ConnContext
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		if connContext != nil {
			ctx = connContext(ctx, conn)
		}
		c, limited := unwrap(conn)
		return context.WithValue(ctx, spareKey{}, limited && c.spare)
	}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if c, limited := unwrap(conn); limited {
			c.setIdle(state == http.StateNew || state == http.StateIdle)
		}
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
				newExchange(w, r, api).fail(Errorf(http.StatusTooManyRequests, "",
					"the server is busy: all its %d connections (--max-connections) have a request. Try again shortly", limit))
				return
			}
		}
		handler.ServeHTTP(w, r)
	})
	return &limitedListener{Listener: listener, limit: limit, freed: make(chan struct{}, 1), largeHeaders: make(chan struct{}, maxLargeHeaders)}
}

// spareKey is the context key that says whether a connection is beyond the limit.
type spareKey struct{}

func unwrap(conn net.Conn) (c *connection, limited bool) {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	c, limited = conn.(*connection)
	return c, limited
}

type limitedListener struct {
	net.Listener
	limit        int
	freed        chan struct{} // holds a signal after a connection has closed
	largeHeaders chan struct{} // a semaphore

	// mu also guards the state of every connection.
	mu             sync.Mutex
	within, spares int
	idle           linked.List // of the *connection that have no request, longest idle first
}

// Accept returns the next connection once there is room for it.
func (l *limitedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: conn, listener: l, closed: make(chan struct{})}
	for {
		admitted, quiet := l.admit(c)
		switch {
		case admitted:
			return c, nil
		case quiet != nil:
			_ = quiet.Close() // It has no request to lose.
			continue
		}
		select {
		case <-l.freed:
		case <-time.After(quietTime / 10):
		}
	}
}

// admit counts c if there is room. If not, it may name a connection to close.
func (l *limitedListener) admit(c *connection) (admitted bool, quiet *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.within < l.limit {
		l.within++
		return true, nil
	}
	if front := l.idle.Front(); front != nil && time.Since(front.Value.(*connection).idleSince) >= quietTime {
		return false, front.Value.(*connection)
	}
	if c.spare = l.spares < spareConnections; c.spare {
		l.spares++
	}
	return c.spare, nil
}

type connection struct {
	net.Conn
	listener  *limitedListener
	spare     bool
	closed    chan struct{}
	closeOnce sync.Once

	place     *linked.Element // among the idle, or nil
	idleSince time.Time
	// headerBytes counts what was read since then, and large says that the connection
	// holds a place in largeHeaders.
	headerBytes int
	large       bool
}

func (c *connection) setIdle(idle bool) {
	l := c.listener
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.place != nil {
		l.idle.Remove(c.place)
	}
	if c.large {
		<-l.largeHeaders
	}
	c.place, c.headerBytes, c.large = nil, 0, false
	select {
	case <-c.closed:
	default:
		if idle {
			c.place, c.idleSince = l.idle.PushBack(c), time.Now()
		}
	}
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	l := c.listener
	l.mu.Lock()
	if c.place != nil {
		c.headerBytes += n
	}
	grown := c.headerBytes > largeHeaderBytes && !c.large
	l.mu.Unlock()
	if grown {
		select {
		case l.largeHeaders <- struct{}{}:
			// The server reports the connection's next state, which gives the place back.
			l.mu.Lock()
			c.large = true
			l.mu.Unlock()
		case <-c.closed:
			return 0, net.ErrClosed
		}
	}
	return n, err
}

// CloseWrite lets the server end a response while a body that it has refused still arrives.
func (c *connection) CloseWrite() error {
	if socket, ok := c.Conn.(*net.TCPConn); ok {
		return socket.CloseWrite()
	}
	return errors.ErrUnsupported
}

func (c *connection) Close() error {
	err := c.Conn.Close()
	c.closeOnce.Do(func() {
		l := c.listener
		close(c.closed)
		c.setIdle(false)
		l.mu.Lock()
		defer l.mu.Unlock()
		if c.spare {
			l.spares--
		} else {
			l.within--
		}
		select {
		case l.freed <- struct{}{}:
		default:
		}
	})
	return err
}

//go:build stress && linux

package stress

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

const (
	clients  = 100
	stepTime = 5 * time.Millisecond
	maxGap   = 250 * time.Millisecond
	// loadTime is how long the clients wait for their answers before they leave.
	loadTime = 12 * time.Second
)

// One server takes every kind in turn, so that what one leaves behind adds to the next.
func TestTheHeaviestRequestsHarmNoStream(t *testing.T) {
	s := startServer(t, stepTime)
	kinds := heaviest(func(fields string) string { return gjson.Get(s.post(t, responses, "{"+fields+"}"), "id").Str })
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			assert.Less(t, s.endure(t, func(ctx context.Context) string { return s.load(ctx, t, []kind{k}) }), maxGap)
		})
	}
	t.Run("all kinds at once", func(t *testing.T) {
		assert.Less(t, s.endure(t, func(ctx context.Context) string { return s.load(ctx, t, kinds) }), maxGap)
	})
	// This one is held to the memory cap only. Thousands of connections that close at
	// once all wake their goroutines, and the streams wait behind those.
	t.Run("the same with 6,000 headers that never end", func(t *testing.T) {
		s.endure(t, func(ctx context.Context) string {
			outcome := make(chan string)
			go func() { outcome <- s.load(ctx, t, kinds) }()
			time.Sleep(loadTime / 3)
			return s.holdConnections(ctx, t) + ", " + <-outcome
		})
	})
	// This one takes half of the budget, which would leave the other kinds untried.
	t.Run("the most tiles", func(t *testing.T) {
		tiles := []kind{plain("the most tiles", chatRoute, blanks(26, 1))}
		assert.Less(t, s.endure(t, func(ctx context.Context) string { return s.load(ctx, t, tiles) }), maxGap)
	})
	assert.Zero(t, s.metric(t, "belay_plugin_restarts_total"))

	t.Run("SIGTERM under all kinds", func(t *testing.T) {
		ctx, leave := context.WithCancel(t.Context())
		var load sync.WaitGroup
		defer load.Wait()
		defer leave()
		load.Go(func() { s.load(ctx, t, kinds) })
		time.Sleep(loadTime / 3)
		began := time.Now()
		require.NoError(t, s.cmd.Process.Signal(syscall.SIGTERM))
		select {
		case <-s.exited:
			t.Logf("exited after %.2f s, of %v", time.Since(began).Seconds(), shutdownTimeout)
			assert.Zero(t, s.cmd.ProcessState.ExitCode())
		case <-time.After(shutdownTimeout):
			t.Error("the server outlived --shutdown-timeout")
		}
	})
}

// endure runs a load beside the ordinary clients, which are by default two streams, one
// of them constrained. It returns their longest gap.
func (s *server) endure(t *testing.T, load func(context.Context) string) time.Duration {
	s.peakMemory(t)
	watchers := s.ordinary(t)
	ctx, leave := context.WithTimeout(t.Context(), loadTime)
	defer leave()
	outcome := load(ctx)
	time.Sleep(maxGap) // Cleaning up after the clients is the host's work too.
	var gaps []time.Duration
	for _, stop := range watchers {
		gaps = append(gaps, stop().Round(time.Millisecond))
	}
	s.awaitRest(t)
	peak := s.peakMemory(t)
	t.Logf("longest gaps %v, peak %4.0f MB; %s", gaps, peak/1e6, outcome)
	assert.Less(t, peak, float64(memoryCap))
	return slices.Max(gaps)
}

// load sends 100 requests at once, of the kinds in turn, and sums up the answers.
func (s *server) load(ctx context.Context, t *testing.T, kinds []kind) string {
	var mu sync.Mutex
	outcomes := map[string]int{}
	var running sync.WaitGroup
	for client := range clients {
		running.Go(func() {
			outcome := s.send(ctx, t, kinds[client%len(kinds)], client)
			mu.Lock()
			defer mu.Unlock()
			outcomes[outcome]++
		})
	}
	running.Wait()
	return fmt.Sprint(outcomes)
}

// send makes one request, and returns its status, or "left" if it had none in time.
func (s *server) send(ctx context.Context, t *testing.T, k kind, client int) string {
	conn, err := s.dial(ctx)
	if !assert.NoError(t, err) {
		return "no connection"
	}
	defer func() { _ = conn.Close() }()
	head, tail := k.head(client), k.tail
	_, _ = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", k.route, len(head)+len(tail), head)
	if k.manner == stopsSending {
		tail = tail[:len(tail)-1]
	}
	_, _ = io.Copy(conn, struct{ io.Reader }{strings.NewReader(tail)}) // Reading the answer shows any fault.
	if k.manner != reads {
		<-ctx.Done()
		return "left"
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "left"
	}
	var start [300]byte
	n, _ := io.ReadFull(response.Body, start[:])
	switch response.StatusCode {
	case http.StatusOK, http.StatusServiceUnavailable:
	case http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusTooManyRequests:
		assert.Regexp(t, `limit|--max-|at most|maximum context`, string(start[:n]), "a refusal names its limit")
	case http.StatusNotFound:
		assert.Contains(t, string(start[:n]), "has forgotten it", "only a stored response may be missing")
	default:
		t.Errorf("%s: %s", response.Status, start[:n])
	}
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		return "left"
	}
	return fmt.Sprint(response.StatusCode)
}

// dial opens a connection that is closed when ctx ends.
func (s *server) dial(ctx context.Context) (net.Conn, error) {
	conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
	if err == nil {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
	}
	return conn, err
}

// holdConnections opens more connections than the server keeps, each with the
// largest header, and never ends one.
func (s *server) holdConnections(ctx context.Context, t *testing.T) string {
	const count = 6000
	header := "POST " + textRoute + " HTTP/1.1\r\nHost: localhost\r\nX-Padding: " + strings.Repeat("a", 63<<10)
	opened := 0
	for ; opened < count && ctx.Err() == nil; opened++ {
		conn, err := s.dial(ctx)
		require.NoError(t, err, "this needs ulimit -n above %d", count)
		_, _ = io.WriteString(conn, header) // The server may have closed it.
	}
	<-ctx.Done()
	return fmt.Sprintf("%d connections", opened)
}

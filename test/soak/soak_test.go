// Package soak holds a server under load while clients leave and its plugin is killed.
package soak

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin/server"
)

var duration = flag.Duration("soak", 0, "how long the long form runs; without it, a short form does")

const (
	pluginArg = "platform-cpu"
	// patience bounds every wait, so that a hang fails the test.
	patience = 2 * time.Minute
	// heapSlack is the growth allowed after the first round. In a run of ten
	// minutes it is a few bytes a request.
	heapSlack = 1 << 20
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == pluginArg {
		os.Args = slices.Delete(os.Args, 1, 2)
		server.Main(cpu.New("soak"))
	}
	os.Exit(m.Run())
}

// The load comes in rounds, as only a server at rest shows what it has kept.
func TestTheServerOutlastsLeavingClientsAndPluginKills(t *testing.T) {
	rounds, clients, kills := 3, 16, 1
	if *duration > 0 {
		rounds, clients, kills = 10, 256, 3
	}
	s := start(t, clients)
	var first footprint
	for round := range rounds {
		s.load(t, clients, kills, *duration/time.Duration(rounds))
		now := s.rest(t, first.goroutines)
		stats := s.engine.Stats()
		t.Logf("round %d: %d answered, %d left early, %d restarts, %d preemptions; at rest %d goroutines, %d KiB of heap",
			round+1, s.answered.Load(), s.left.Load(), stats.PluginRestarts, stats.Preemptions, now.goroutines, now.heap>>10)
		if round == 0 {
			first = now
		}
		require.LessOrEqual(t, now.heap, first.heap+heapSlack)
		require.EqualValues(t, (round+1)*kills, stats.PluginRestarts)
	}
	assert.Positive(t, s.left.Load())
}

type soak struct {
	engine *host.Engine
	client client
	calls  []call
	// want holds each call's answer when it ran alone.
	want []answer

	sent, answered, left atomic.Int64
}

func start(t *testing.T, clients int) *soak {
	self, err := os.Executable()
	require.NoError(t, err)
	t.Setenv("BELAY_PLUGIN_PATH", "")
	engine, err := host.New(t.Context(), host.Config{
		Model: fixture.Load(t, "llama").Dir, Device: "cpu", Plugins: host.PluginConfig{CPUCommand: []string{self, pluginArg}},
		// The pool is too small for all the clients, so that they wait and are preempted.
		MaxModelLen: 256, BlockSize: 16, NumBlocks: 16 + clients/4, MaxNumBatchedTokens: 256, MaxWaiting: 4096,
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })
	handler, err := openai.NewHandler(engine, openai.Config{ModelNames: []string{"tiny"}})
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	httpServer := openai.NewServer(handler, nil)
	go func() { _ = httpServer.Serve(listener) }()
	t.Cleanup(func() { assert.NoError(t, httpServer.Close()) })

	s := &soak{engine: engine, calls: calls(), client: client{
		http: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: clients}, Timeout: patience},
		url:  "http://" + listener.Addr().String(),
	}}
	for _, call := range s.calls {
		a, err := s.client.ask(t.Context(), call)
		require.NoError(t, err)
		s.want = append(s.want, a)
	}
	return s
}

// load runs the clients for at least the given time, and kills the plugin at
// even intervals, each time after it has given some answers.
func (s *soak) load(t *testing.T, clients, kills int, length time.Duration) {
	var running sync.WaitGroup
	var stop atomic.Bool
	defer running.Wait()
	defer stop.Store(true)
	for range clients {
		running.Go(func() {
			for !stop.Load() {
				if !assert.NoError(t, s.request(t.Context())) {
					return
				}
			}
		})
	}
	for i := range kills + 1 {
		goal := s.answered.Load() + int64(clients/2)
		time.Sleep(length / time.Duration(kills+1))
		require.Eventually(t, func() bool { return s.answered.Load() >= goal || t.Failed() }, patience, time.Millisecond)
		require.False(t, t.Failed())
		if before := s.engine.Stats(); i < kills {
			require.NoError(t, syscall.Kill(before.PluginPID, syscall.SIGKILL))
			require.Eventually(t, func() bool { return s.engine.Stats().PluginRestarts > before.PluginRestarts }, patience, time.Millisecond)
		}
	}
}

func (s *soak) request(ctx context.Context) error {
	if s.sent.Add(1)%10 == 0 {
		s.left.Add(1)
		return s.client.leave(ctx)
	}
	i := rand.N(len(s.calls))
	got, err := s.client.ask(ctx, s.calls[i])
	if err == nil && got != s.want[i] {
		err = fmt.Errorf("%s got %q, but alone %q", s.calls[i].body, got, s.want[i])
	}
	s.answered.Add(1)
	return err
}

type footprint struct {
	goroutines int
	heap       uint64
}

// rest waits until the engine is empty and the goroutines have settled, at no
// more than limit unless that is 0.
func (s *soak) rest(t *testing.T, limit int) footprint {
	require.False(t, t.Failed())
	previous := 0
	for deadline := time.Now().Add(patience); ; time.Sleep(100 * time.Millisecond) {
		s.client.http.CloseIdleConnections()
		stats, count := s.engine.Stats(), runtime.NumGoroutine()
		if stats.Running+stats.Waiting == 0 && stats.KVUsage == 0 && count == previous && (limit == 0 || count <= limit) {
			break
		}
		require.False(t, time.Now().After(deadline), "not at rest: %+v, and %d goroutines against %d at first", stats, count, limit)
		previous = count
	}
	// The second collection frees what the first took out of the sync.Pools.
	runtime.GC()
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return footprint{previous, memory.HeapAlloc}
}

package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/belay-engine/belay/plugin/internal/handshake"
	"github.com/belay-engine/belay/plugin/internal/revision"
	"github.com/belay-engine/belay/plugin/internal/session"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// serveHost serves the host that started this process.
func serveHost(s *session.Session, revisions []revision.Revision) error {
	stdout, stderr := os.Stdout, os.Stderr
	if err := redirectStdout(); err != nil {
		return fmt.Errorf("redirecting stdout: %w", err)
	}
	watchLifeline()
	slog.SetDefault(slog.New(slog.NewJSONHandler(stderr, &slog.HandlerOptions{Level: slog.LevelDebug})))

	// After its handshake go-plugin replaces os.Stdout and os.Stderr with pipes
	// that it forwards over gRPC, where a crash would lose the last words. The
	// first call is the first chance to put them back.
	restore := sync.OnceFunc(func() { os.Stdout, os.Stderr = stdout, stderr })
	intercept := grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, call grpc.UnaryHandler) (any, error) {
		restore()
		return call(ctx, req)
	})

	var listening atomic.Bool
	cfg := &goplugin.ServeConfig{
		HandshakeConfig:  handshake.Config(),
		VersionedPlugins: pluginSets(s, revisions),
		Logger:           hclog.New(&hclog.LoggerOptions{Output: stderr, Level: hclog.Error, DisableTime: true}),
		GRPCServer: func(opts []grpc.ServerOption) *grpc.Server {
			listening.Store(true)
			return handshake.NewServer(append(opts, intercept))
		},
	}
	// The first newline ends whatever a library printed before main.
	fmt.Printf("\n%s%s\n", handshake.Greeting, handshake.FormatRevisions(revision.Numbers(revisions)))
	return run(s, func() error {
		goplugin.Serve(cfg)
		if !listening.Load() {
			return errors.New("cannot listen on a socket in " + os.Getenv(goplugin.EnvUnixSocketDir))
		}
		return nil
	})
}

func pluginSets(s *session.Session, revisions []revision.Revision) map[int]goplugin.PluginSet {
	sets := map[int]goplugin.PluginSet{}
	for _, r := range revisions {
		sets[r.Number] = handshake.PluginSet(func(server *grpc.Server) {
			shim.RegisterPlatform(server, s)
			r.Register(server, s)
		})
	}
	return sets
}

// redirectStdout keeps the host's pipe as os.Stdout, for the handshake alone,
// and points descriptor 1, where vendor libraries print, at stderr.
func redirectStdout() error {
	fd, err := unix.FcntlInt(uintptr(unix.Stdout), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	os.Stdout = os.NewFile(uintptr(fd), "handshake")
	return unix.Dup2(unix.Stderr, unix.Stdout)
}

// watchLifeline ends the process when the host is gone, whatever the worker is
// doing. It covers what the parent-death signal cannot: macOS, and a plugin
// that a wrapper script started.
func watchLifeline() {
	fd, err := strconv.Atoi(os.Getenv(handshake.LifelineEnv))
	if err != nil {
		return
	}
	unix.CloseOnExec(fd)
	go func() {
		// An error means that a wrapper closed the pipe, not that the host died.
		if _, err := io.Copy(io.Discard, os.NewFile(uintptr(fd), "lifeline")); err == nil {
			os.Exit(1)
		}
	}()
}

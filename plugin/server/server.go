// Package server turns a [plugin.Platform] into a plugin program that serves
// every host API revision.
package server

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/handshake"
	"github.com/belay-engine/belay/plugin/internal/revision"
	"github.com/belay-engine/belay/plugin/internal/session"
)

// revisionsEnv narrows the revisions as [Revisions] does.
const revisionsEnv = "BELAY_PLUGIN_REVISIONS"

// Option adjusts [Main].
type Option func(*options)

type options struct {
	subsets [][]int
}

// Revisions serves only the given host API revisions. BELAY_PLUGIN_REVISIONS=1,2
// in the plugin's environment does the same; with both, a revision must be in each.
func Revisions(r ...int) Option {
	return func(o *options) { o.subsets = append(o.subsets, r) }
}

// Main is the whole of a plugin's main function, and never returns. It locks its
// goroutine to its thread, and makes every call of p and of its worker there. A
// panic in one of them ends the process, with the trace on stderr.
//
// Started by a host, it serves until that host shuts it down or dies. Standard
// output then goes to stderr, and the default [log/slog] logger to the host's
// log. Otherwise it reads [os.Args]: with --debug it serves any host that
// attaches, and without it says what it is and exits with status 2.
//
// If BELAY_PLUGIN_PROFILE names a folder, pprof profiles are written there.
func Main(p plugin.Platform, opts ...Option) {
	runtime.LockOSThread()
	revisions, err := servedRevisions(opts)
	switch {
	case err != nil:
	case os.Getenv(handshake.CookieEnv) == handshake.Cookie:
		err = profiled(func() error { return serveHost(session.New(p), revisions) })
	case slices.Contains(os.Args[1:], "--debug"):
		err = profiled(func() error { return serveDebug(session.New(p), revisions) })
	default:
		introduce(p.Describe(), revisions)
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", filepath.Base(os.Args[0]), err)
		os.Exit(1)
	}
	os.Exit(0)
}

func servedRevisions(opts []Option) ([]revision.Revision, error) {
	var o options
	for _, opt := range opts {
		opt(&o)
	}
	offered := revision.Among(o.subsets...)
	if len(offered) == 0 {
		return nil, fmt.Errorf("server.Revisions leaves none of the host API revisions %v", revision.Numbers(revision.All()))
	}
	value := os.Getenv(revisionsEnv)
	if value == "" {
		return offered, nil
	}
	subset, err := handshake.ParseRevisions(value)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", revisionsEnv, err)
	}
	served := revision.Among(revision.Numbers(offered), subset)
	if len(served) == 0 {
		return nil, fmt.Errorf("%s=%s leaves none of this plugin's host API revisions %v", revisionsEnv, value, revision.Numbers(offered))
	}
	return served, nil
}

func introduce(d plugin.Description, revisions []revision.Revision) {
	fmt.Fprintf(os.Stderr, `This is a Belay platform plugin: %[1]s %[2]s, host API revisions %[3]s.
belay starts it when you pass --device %[1]s. It looks for belay-platform-%[1]s in
--plugin-dir, in BELAY_PLUGIN_PATH, and beside its own executable.
To run it in a debugger, pass --debug.
`, d.Name, d.Version, handshake.FormatRevisions(revision.Numbers(revisions)))
}

// run gives the calling goroutine to the session until serve returns.
func run(s *session.Session, serve func() error) error {
	ctx, stop := context.WithCancel(context.Background())
	var serveErr error
	go func() {
		defer stop()
		serveErr = serve()
	}()
	closeErr := s.Run(ctx)
	return errors.Join(serveErr, closeErr)
}

package host

import (
	"errors"
	"fmt"
	"strings"

	"github.com/belay-engine/belay/host/internal/profile"
)

var (
	// ErrNoProfiler is the error of profiling an engine without [Config.ProfilerConfig].
	ErrNoProfiler = errors.New("there is no profiler, unless the server starts with --profiler-config")
	// ErrNotProfiling is the error of [Engine.StopProfile] when there is nothing to stop.
	ErrNotProfiling = profile.ErrNotStarted
)

// newProfiler returns nil if the settings ask for none.
func newProfiler(cfg Config) (*profile.Profiler, error) {
	if cfg.ProfilerConfig == "" {
		return nil, nil
	}
	settings, ignored, err := profile.ParseConfig(cfg.ProfilerConfig)
	if err != nil {
		return nil, fmt.Errorf("--profiler-config: %w", err)
	}
	if len(ignored) > 0 {
		cfg.Logger.Warn("ignoring keys of --profiler-config that have no meaning in Belay", "keys", strings.Join(ignored, " "))
	}
	if settings.Profiler == "" {
		return nil, nil
	}
	return profile.New(settings), nil
}

// StartProfile begins to record the times of each step, unless that has begun.
func (e *Engine) StartProfile() error {
	if e.profiler == nil {
		return ErrNoProfiler
	}
	if err := e.Err(); err != nil {
		return err
	}
	if err := e.profiler.Start(); err != nil {
		return fmt.Errorf("cannot make torch_profiler_dir: %w", err)
	}
	return nil
}

// StopProfile waits for the steps under way, and returns the path of a new trace in Chrome's JSON
// format. If it cannot write that, it may be called again. An engine that stops calls it too.
func (e *Engine) StopProfile() (path string, err error) {
	if e.profiler == nil {
		return "", ErrNoProfiler
	}
	trace, err := e.profiler.Stop()
	switch {
	case errors.Is(err, ErrNotProfiling):
		return "", err
	case err != nil:
		e.cfg.Logger.Error("cannot write the trace", "error", err)
		return "", fmt.Errorf("cannot write the trace: %w", err)
	}
	e.cfg.Logger.Info("wrote a trace", "path", trace.Path, "steps", trace.Steps, "omitted_steps", trace.Omitted)
	return trace.Path, nil
}

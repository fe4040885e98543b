package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/belay-engine/belay/host/internal/fingerprint"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
)

// docs/deployment.md states these figures under "Recovery".
const (
	// maxRestarts is how many plugins in a row may load and yet complete no step.
	maxRestarts = 5
	// restartDeadline bounds the time from a fault until a plugin is ready again.
	restartDeadline = 10 * time.Minute
	// The first attempt to restart is made at once. The pause before the second is
	// firstBackoff, and it doubles up to maxBackoff until a token is produced.
	firstBackoff = 50 * time.Millisecond
	maxBackoff   = 10 * time.Second
	// maxExternalKills is how many restarts may pass without a token before a signal
	// no longer counts as from outside. The kernel's OOM killer sends SIGKILL too,
	// and would end the same long prefill for ever.
	maxExternalKills = 5
)

// completedStep notes that the plugin works, and whether it produced a token.
func (s *supervisor) completedStep(token bool) {
	s.restartsSinceStep = 0
	if token {
		s.restartsSinceToken = 0
	}
}

// backoff returns the pause that follows so many attempts to restart.
func backoff(attempts int) time.Duration {
	if attempts == 0 {
		return 0
	}
	return min(firstBackoff<<min(attempts-1, 16), maxBackoff)
}

// killPlugin ends the faulted plugin, and reports whether a request may have caused
// the fault. None has if a signal from outside killed or stopped the process,
// unless that keeps happening before the next token.
func (s *supervisor) killPlugin(fault error) (blame bool) {
	var exit *client.ExitError
	outside := errors.As(fault, &exit) && (exit.Signal == syscall.SIGKILL || exit.Signal == syscall.SIGTERM) ||
		errors.Is(fault, errHung) && isStopped(s.plugin.PID())
	attrs := []any{"error", fault}
	if exit != nil && exit.Signal == syscall.SIGKILL {
		attrs = append(attrs, "hint", "if nobody killed it, it ran out of memory: lower --kv-cache-memory-bytes")
	}
	s.log.Warn("lost the plugin", attrs...)
	s.abandonSteps()
	s.plugin.Kill()
	_ = s.plugin.Close() // It is already known to be broken.
	return !outside || s.restartsSinceToken >= maxExternalKills
}

// isStopped reports whether a signal has stopped a process, where /proc can tell.
func isStopped(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The state follows the command's name, which is in parentheses.
	return err == nil && strings.HasPrefix(string(stat[strings.LastIndexByte(string(stat), ')')+1:]), " T")
}

// restart replaces the plugin, and calls started with the id of the new process
// once it is ready. It returns an error when the engine must give up.
//
// With checkHealth, the plugin must first complete a step of the host's own. That
// is for when no request will show it to work: otherwise a few bad requests in a
// row, or a few kills while idle, would count as a plugin that never does.
func (s *supervisor) restart(ctx context.Context, fault error, checkHealth bool, started func(pid int)) error {
	if s.attached {
		return s.giveUp(ctx, "an attached plugin cannot be restarted", fault)
	}
	deadline, cancel := context.WithTimeout(ctx, restartDeadline)
	defer cancel()
	for s.restartsSinceStep < maxRestarts {
		switch err := s.respawn(deadline); {
		case errors.Is(err, fingerprint.ErrChanged):
			return s.giveUp(ctx, "the plugin cannot be restarted with the same model", err)
		case err != nil:
			return s.giveUp(ctx, fmt.Sprintf("the plugin was not ready again within %v", restartDeadline), err)
		}
		if checkHealth {
			if fault = s.healthCheck(ctx); fault != nil {
				s.killPlugin(fault)
				continue
			}
		}
		started(s.plugin.PID())
		return nil
	}
	return s.giveUp(ctx, fmt.Sprintf("the plugin completed no step after %d restarts", maxRestarts), fault)
}

// respawn tries to load a new plugin until ctx ends or the checkpoint proves to
// have changed. Most reasons for a failure to start go away by themselves: a lack
// of descriptors, a mount that is absent, or a device that is being reset.
func (s *supervisor) respawn(ctx context.Context) error {
	var lastErr error
	for failures := 0; ; failures++ {
		pause := backoff(s.restartsSinceToken + failures)
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return cmp.Or(lastErr, ctx.Err())
		}
		fresh, err := s.plugin.Respawn(ctx, s.layout)
		switch {
		case err == nil:
			s.plugin = fresh
			s.restartsSinceStep++
			s.restartsSinceToken++
			s.log.Info("restarted the plugin", "attempt", failures+1, "pause", pause, "pid", fresh.PID())
			return nil
		case errors.Is(err, fingerprint.ErrChanged):
			return err
		case ctx.Err() != nil:
			return cmp.Or(lastErr, err)
		}
		s.log.Warn("could not restart the plugin; trying again", "attempt", failures+1, "error", err)
		lastErr = err
	}
}

// healthCheck runs a one-token request, under an id that no real one has, on a
// plugin whose cache is still empty.
func (s *supervisor) healthCheck(ctx context.Context) error {
	request := plugin.NewRequest{Work: plugin.Work{NumScheduled: 1}, Prompt: []int32{0}, Labels: s.labels}
	for _, g := range s.layout.Groups {
		blocks := []int32{0}
		if g.Kind == plugin.RecurrentState {
			blocks = []int32{plugin.NoBlock, 0}
		}
		request.Blocks = append(request.Blocks, blocks)
	}
	for _, step := range []*plugin.Step{{New: []plugin.NewRequest{request}}, {Finished: []plugin.RequestID{request.ID}}} {
		if err := s.run(ctx, step); err != nil {
			return err
		}
	}
	s.completedStep(true)
	return nil
}

// giveUp returns the error that ends the engine, which is ctx's if it was closed.
func (s *supervisor) giveUp(ctx context.Context, why string, fault error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	stderr := s.plugin.StderrTail()
	if exit := (*client.ExitError)(nil); errors.As(fault, &exit) {
		stderr = exit.Stderr
	}
	s.log.Error("giving up: "+why, "error", fault, "plugin_stderr", stderr)
	return fmt.Errorf("%w: %s: %w", ErrEngineFailed, why, fault)
}

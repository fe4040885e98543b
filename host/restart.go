package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
)

const (
	// maxRestarts is how many restarts may pass without a completed step.
	maxRestarts = 5
	// restartDeadline bounds the time from a fault until a plugin is ready again.
	restartDeadline = 10 * time.Minute
	// firstBackoff is the pause before the second restart with no token since the
	// first. It doubles up to maxBackoff.
	firstBackoff = 50 * time.Millisecond
	maxBackoff   = 10 * time.Second
	// maxBlameless is how many restarts may pass without a token before a signal
	// no longer counts as from outside. The kernel's OOM killer sends SIGKILL too,
	// and would end the same long prefill for ever.
	maxBlameless = 5
)

// completedStep notes that the plugin works, and whether it produced a token.
func (s *supervisor) completedStep(token bool) {
	s.restarts = 0
	if token {
		s.restartsSinceToken = 0
	}
}

// backoff returns the pause before the next restart.
func (s *supervisor) backoff() time.Duration {
	if s.restartsSinceToken == 0 {
		return 0
	}
	return min(firstBackoff<<min(s.restartsSinceToken-1, 16), maxBackoff)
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
	s.plugin.Kill()
	_ = s.plugin.Close() // It is already known to be broken.
	return !outside || s.restartsSinceToken >= maxBlameless
}

// isStopped reports whether a signal has stopped a process, where /proc can tell.
func isStopped(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The state follows the command's name, which is in parentheses.
	return err == nil && strings.HasPrefix(string(stat[strings.LastIndexByte(string(stat), ')')+1:]), " T")
}

// restart starts the plugin again, calling started with the id of the process
// once it is ready. It returns an error when the engine must give up.
//
// With prove, the plugin must first complete a step of the host's own. That is
// for when no request will show it to work: otherwise a few bad requests in a
// row, or a few kills while idle, would count as a plugin that never does.
func (s *supervisor) restart(ctx context.Context, fault error, prove bool, started func(pid int)) error {
	attempt, cancel := context.WithTimeout(ctx, restartDeadline)
	defer cancel()
	for !s.attached && s.restarts < maxRestarts && attempt.Err() == nil {
		pause := s.backoff()
		select {
		case <-time.After(pause):
		case <-attempt.Done():
			continue
		}
		s.restarts++
		s.restartsSinceToken++
		fresh, err := s.plugin.Respawn(attempt, s.layout)
		if err != nil {
			s.log.Warn("could not restart the plugin", "attempt", s.restarts, "error", err)
			fault = err
			continue
		}
		s.plugin = fresh
		s.log.Info("restarted the plugin", "attempt", s.restarts, "pause", pause, "pid", fresh.PID())
		if prove {
			if fault = s.healthCheck(ctx); fault != nil {
				s.killPlugin(fault)
				continue
			}
		}
		started(fresh.PID())
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return s.giveUp(fault, attempt.Err() != nil)
}

// healthCheck runs a one-token request, under an id that no real one has, on a
// plugin whose cache is still empty.
func (s *supervisor) healthCheck(ctx context.Context) error {
	request := plugin.NewRequest{Work: plugin.Work{NumScheduled: 1}, Prompt: []int32{0}, Blocks: [][]int32{{0}}}
	for _, step := range []*plugin.Step{{New: []plugin.NewRequest{request}}, {Finished: []plugin.RequestID{request.ID}}} {
		if _, err := s.step(ctx, step, nil, func() {}); err != nil {
			return err
		}
	}
	s.completedStep(true)
	return nil
}

func (s *supervisor) giveUp(fault error, late bool) error {
	why := fmt.Sprintf("the plugin completed no step after %d restarts", s.restarts)
	switch {
	case s.attached:
		why = "an attached plugin cannot be restarted"
	case late:
		why = fmt.Sprintf("the plugin was not ready again within %v", restartDeadline)
	}
	stderr := s.plugin.StderrTail()
	if exit := (*client.ExitError)(nil); errors.As(fault, &exit) {
		stderr = exit.Stderr
	}
	s.log.Error("giving up: "+why, "plugin_stderr", stderr)
	return fmt.Errorf("%w: %s: %w", ErrEngineFailed, why, fault)
}

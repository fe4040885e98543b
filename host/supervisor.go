package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/belay-engine/belay/host/internal/platform"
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

// errHung marks a step that passed its deadline.
var errHung = errors.New("the plugin hangs")

// supervisor holds the plugin process, watches its steps and replaces it.
type supervisor struct {
	plugin      *platform.Plugin
	layout      platform.Layout
	stepTimeout time.Duration
	// attached means that somebody else started the plugin, perhaps in a
	// debugger: its steps have no deadline, and it cannot be restarted.
	attached bool
	log      *slog.Logger
	// restarts counts those since the last completed step, and fruitless those
	// since the last token: a step may only compute again what was lost.
	restarts, fruitless int
}

func newSupervisor(cfg Config, p *platform.Plugin, layout platform.Layout) *supervisor {
	return &supervisor{plugin: p, layout: layout, stepTimeout: cfg.StepTimeout, attached: cfg.Plugins.Attach != "", log: cfg.Logger}
}

// step runs a step on the plugin, and calls meanwhile once it is under way. If
// masks is not nil, it is called before that, as late as the revision allows.
func (s *supervisor) step(ctx context.Context, step *plugin.Step, masks func() []plugin.Mask, meanwhile func()) (*plugin.Output, error) {
	allowed := s.allowance(step)
	if !s.attached {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, allowed, errHung)
		defer cancel()
	}
	// A large step to a plugin that has stopped reading would block for ever.
	stopWatching := context.AfterFunc(ctx, s.plugin.Kill)
	err := s.plugin.Submit(step, masks)
	stopWatching()

	var out *plugin.Output
	if err == nil {
		meanwhile()
		out, err = s.plugin.Receive(ctx)
	}
	if err != nil && errors.Is(context.Cause(ctx), errHung) {
		err = fmt.Errorf("%w: step %d took more than %v (see --step-timeout)", errHung, step.ID, allowed.Round(time.Millisecond))
	}
	return out, err
}

// allowance returns the time that a step may take: the step timeout, and as much
// again for every 256 tokens, since a long prefill is not a hang. A token counts
// once more for every 8,192 that it attends to.
func (s *supervisor) allowance(step *plugin.Step) time.Duration {
	tokens := 0.0
	for _, w := range step.Scheduled() {
		tokens += float64(w.NumScheduled) * (1 + float64(w.NumComputed+w.NumScheduled)/8192)
	}
	return time.Duration(min(float64(s.stepTimeout)*(1+tokens/256), 1<<62))
}

// idle waits for a signal on wake, and returns an error if the plugin dies first.
func (s *supervisor) idle(ctx context.Context, wake <-chan struct{}) error {
	select {
	case <-s.plugin.Done():
		if _, err := s.plugin.Describe(ctx); err != nil {
			return err // It carries the exit status.
		}
		return errors.New("the plugin exited")
	case <-wake:
	case <-ctx.Done():
	}
	return nil
}

// completedStep notes that the plugin works, and whether it produced a token.
func (s *supervisor) completedStep(token bool) {
	s.restarts = 0
	if token {
		s.fruitless = 0
	}
}

// backoff returns the pause before the next restart.
func (s *supervisor) backoff() time.Duration {
	if s.fruitless == 0 {
		return 0
	}
	return min(firstBackoff<<min(s.fruitless-1, 16), maxBackoff)
}

// bury ends the faulted plugin, and reports whether a request may have caused
// the fault. None has if a signal from outside killed or stopped the process,
// unless that keeps happening before the next token.
func (s *supervisor) bury(fault error) (blame bool) {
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
	return !outside || s.fruitless >= maxBlameless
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
		s.fruitless++
		fresh, err := s.plugin.Respawn(attempt, s.layout)
		if err != nil {
			s.log.Warn("could not restart the plugin", "attempt", s.restarts, "error", err)
			fault = err
			continue
		}
		s.plugin = fresh
		s.log.Info("restarted the plugin", "attempt", s.restarts, "pause", pause, "pid", fresh.PID())
		if prove {
			if fault = s.canary(ctx); fault != nil {
				s.bury(fault)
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

// canary runs a one-token request, under an id that no real one has, on a
// plugin whose cache is still empty.
func (s *supervisor) canary(ctx context.Context) error {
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

// close stops the plugin. Having to kill one that is within a long step, or whose
// driver is slow to let go, loses nothing.
func (s *supervisor) close() error {
	err := s.plugin.Close()
	if errors.Is(err, client.ErrSlowShutdown) {
		s.log.Warn("killed the plugin", "error", err)
		return nil
	}
	return err
}

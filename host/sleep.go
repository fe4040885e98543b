package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

var (
	// ErrSleeping is the error of a call that needs the plugin, from [Engine.Sleep] until [Engine.WakeUp].
	ErrSleeping = errors.New("the engine is asleep, or going to sleep")
	// ErrNoSleepMode is the error of [Engine.Sleep] and [Engine.WakeUp] without [Config.EnableSleepMode].
	ErrNoSleepMode = errors.New("there is no sleep mode, unless the server starts with --enable-sleep-mode")
)

// sleep is one period without a plugin, from when it is asked for.
type sleep struct {
	// begun says that the loop has taken it, and is guarded by the inbox's mutex.
	begun bool
	// asleep is closed when the plugin has exited.
	asleep chan struct{}
	// wake takes each attempt to wake up, with room for its outcome.
	wake chan chan<- error
}

// Sleep turns new calls away with [ErrSleeping], waits for the others to finish, and stops
// the plugin, which frees its device and empties the prefix cache. If ctx ends while calls
// are still running, the engine stays awake. An engine that is asleep stays so.
func (e *Engine) Sleep(ctx context.Context) error {
	if err := e.lockSleep(ctx); err != nil {
		return err
	}
	defer e.changingSleep.Release(1)
	s := e.inbox.askSleep()
	for left := ctx.Done(); ; left = nil {
		select {
		case <-s.asleep:
			return e.Err()
		case <-e.done:
			return e.err
		case <-left:
			if e.inbox.withdrawSleep() {
				return ctx.Err()
			}
		}
	}
}

// WakeUp loads the model on a new plugin, unless the engine is awake. If that fails, as when
// another program holds the device, the engine stays asleep. ctx bounds only the wait for an
// earlier Sleep or WakeUp.
func (e *Engine) WakeUp(ctx context.Context) error {
	if err := e.lockSleep(ctx); err != nil {
		return err
	}
	defer e.changingSleep.Release(1)
	s := e.inbox.begunSleep()
	if s == nil {
		return e.Err()
	}
	outcome := make(chan error, 1)
	select {
	case s.wake <- outcome:
		return <-outcome
	case <-e.done:
		return e.err
	}
}

// Sleeping reports whether the engine has given its device up. It never waits.
func (e *Engine) Sleeping() bool {
	if s := e.inbox.begunSleep(); s != nil {
		select {
		case <-s.asleep:
			return true
		default:
		}
	}
	return false
}

func (e *Engine) lockSleep(ctx context.Context) error {
	if !e.cfg.EnableSleepMode {
		return ErrNoSleepMode
	}
	return e.changingSleep.Acquire(ctx, 1)
}

// askSleep returns the present sleep, or a new one.
func (b *inbox) askSleep() *sleep {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sleep = cmp.Or(b.sleep, &sleep{asleep: make(chan struct{}), wake: make(chan chan<- error)})
	signal(b.changed)
	return b.sleep
}

// withdrawSleep reports whether it came before the loop took the sleep.
func (b *inbox) withdrawSleep() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.sleep.begun {
		b.sleep = nil
	}
	return b.sleep == nil
}

// beginSleep gives the loop the sleep that was asked for, once no caller waits for the plugin.
func (b *inbox) beginSleep() *sleep {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sleep == nil || b.open > 0 || len(b.mail.adapters) > 0 {
		return nil
	}
	b.sleep.begun = true
	return b.sleep
}

// begunSleep returns the sleep that the loop has taken, or nil.
func (b *inbox) begunSleep() *sleep {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sleep == nil || !b.sleep.begun {
		return nil
	}
	return b.sleep
}

func (b *inbox) endSleep() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sleep = nil
}

// sleep stops an idle plugin, and returns when there is a new one or ctx has ended. It asks
// nothing of the protocol, so it works with every plugin.
func (l *loop) sleep(ctx context.Context, s *sleep) {
	log := l.supervisor.log
	if err := l.supervisor.close(); err != nil {
		log.Warn("the plugin did not stop cleanly", "error", err)
	}
	l.residency.forget()
	l.scheduler.Recover(false)
	log.Info("went to sleep")
	close(s.asleep)
	for {
		select {
		case <-ctx.Done():
			return
		case outcome := <-s.wake:
			if err := l.supervisor.resume(ctx); err != nil {
				log.Warn("could not wake up", "error", err)
				outcome <- cmp.Or(context.Cause(ctx), fmt.Errorf("could not wake up: %w", err))
				continue
			}
			l.stats.setPID(l.supervisor.plugin.PID())
			log.Info("woke up", "pid", l.supervisor.plugin.PID())
			l.inbox.endSleep()
			outcome <- nil
			return
		}
	}
}

// resume makes one attempt to replace a plugin that was closed.
func (s *supervisor) resume(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, restartDeadline)
	defer cancel()
	fresh, err := s.plugin.Respawn(ctx, s.layout)
	if err == nil {
		s.plugin = fresh
	}
	return err
}

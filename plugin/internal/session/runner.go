package session

import (
	"errors"
	"fmt"
	"reflect"

	"github.com/belay-engine/belay/plugin"
)

// Runner makes a worker's step calls, and refuses those out of order. It is for
// the device goroutine only.
type Runner struct {
	worker      plugin.Worker
	speculative bool
	notReady    error // the refusal of a step that comes before WarmUp
	failure     error // the first error that left the device in an unknown state

	step  *plugin.Step // the last one executed
	phase phase
}

// phase is how far the last step has come.
type phase int

const (
	idle phase = iota
	executed
	masksRefused
	sampled
)

// guard makes a call, unless the worker has failed.
func (r *Runner) guard(call func() error) error {
	if r.failure != nil {
		return fmt.Errorf("the worker has already failed: %w", r.failure)
	}
	err := call()
	if err != nil && r.worker != nil && !errors.Is(err, plugin.ErrRefused) {
		r.failure = err
	}
	return err
}

// Execute applies a step. A step whose masks were refused may come again,
// unchanged, and is not applied twice.
func (r *Runner) Execute(step *plugin.Step) error {
	return r.guard(func() error {
		switch {
		case r.notReady != nil:
			return r.notReady
		case r.phase == masksRefused && reflect.DeepEqual(step, r.step):
			return nil
		case r.phase == executed || r.phase == masksRefused:
			return plugin.Refuse("Execute of step %d is out of order: step %d waits to be sampled", step.ID, r.step.ID)
		}
		if err := r.worker.Execute(step); err != nil {
			return err
		}
		r.step, r.phase = step, executed
		if step.Empty() {
			r.phase = idle
		}
		return nil
	})
}

// Sample picks the tokens of the step just executed.
func (r *Runner) Sample(stepID uint64, masks []plugin.Mask) (out *plugin.Output, err error) {
	err = r.guard(func() (err error) {
		if (r.phase != executed && r.phase != masksRefused) || r.step.ID != stepID {
			return plugin.Refuse("Sample is out of order: step %d does not wait to be sampled", stepID)
		}
		out, err = r.worker.Sample(masks)
		switch {
		case err != nil:
			r.phase = masksRefused
			return err
		case out == nil:
			return fmt.Errorf("the worker sampled step %d and returned no output", stepID)
		case out.StepID != stepID:
			return fmt.Errorf("the worker sampled step %d and returned the output of step %d", stepID, out.StepID)
		}
		r.phase = sampled
		return nil
	})
	if err != nil {
		return nil, err
	}
	return out, nil
}

// TakeDrafts returns the proposals that follow the step just sampled. A worker
// that is no [plugin.Drafter] has none.
func (r *Runner) TakeDrafts(stepID uint64) (drafts []plugin.Draft, err error) {
	err = r.guard(func() (err error) {
		if r.phase != sampled || r.step.ID != stepID {
			return plugin.Refuse("TakeDrafts is out of order: step %d was not just sampled", stepID)
		}
		r.phase = idle
		if drafter, ok := r.worker.(plugin.Drafter); ok {
			if drafts, err = drafter.TakeDrafts(); err != nil {
				// Not wrapped: the step has run, so this cannot pass for its refusal.
				return errors.New(err.Error())
			}
		}
		return nil
	})
	return drafts, err
}

// Speculative reports whether the worker's settings ask for drafts.
func (r *Runner) Speculative() bool { return r.speculative }

package matcher

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/grammar"
)

// The work that a request's masks may take, in the units of [grammar.Meter].
// docs/structured-output.md states them.
const (
	// maxWork is what a request starts with, and the most that it can save up.
	maxWork = 500_000_000
	// tokenWork is what each of its tokens adds. It is several times the cost of a
	// plain string's mask on the largest vocabularies, and fits in a short turn.
	tokenWork = 2_000_000
	// unitTime is roughly what a unit takes.
	unitTime = 4 * time.Nanosecond
)

// ErrTooCostly is the error of a constraint whose masks have used up their budget.
var ErrTooCostly = errors.New("its masks pass the limit on their work: use fewer alternatives, or simpler patterns within them")

// Masker computes the masks of one call's samples, within one budget. It serves
// them one at a time, so that all but the first find a mask in the cache.
type Masker struct {
	ctx     context.Context
	account *budget.Account
	slow    atomic.Bool

	// mu is held throughout Do, and guards the rest.
	mu   sync.Mutex
	turn *budget.Turn
	left int64
	// spent is the work of the present or the last Do, and total that of all the
	// tokens so far.
	spent, total, tokens int64
}

// NewMasker returns a Masker that works on the account in ctx, until ctx ends.
func NewMasker(ctx context.Context) *Masker {
	return &Masker{ctx: ctx, account: budget.FromContext(ctx), left: maxWork}
}

// Slow reports whether the latest masks took long, so that the next are not worth
// waiting for.
func (m *Masker) Slow() bool { return m.slow.Load() }

// Do waits for a turn, and runs the work for one token of one sample in it. It
// returns the context's error instead if that ends first.
func (m *Masker) Do(work func() error) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	// The mean so far predicts the cost, and a request that is new counts as costly.
	expected := min((m.total+tokenWork)/(m.tokens+1), tokenWork)
	if m.turn, err = m.account.Turn(m.ctx, time.Duration(expected)*unitTime); err != nil {
		return err
	}
	defer m.turn.End()
	m.left, m.spent = min(m.left+tokenWork, maxWork), 0
	err = work()
	m.total, m.tokens = m.total+m.spent, m.tokens+1
	m.slow.Store(m.spent > tokenWork)
	return err
}

// mask is [grammar.State.Mask] within Do. Nobody knows a mask's cost beforehand,
// so it is tried in the short turn, and begun again in a long one if need be.
func (m *Masker) mask(state grammar.State, dst []uint32) (bool, error) {
	if some, err := m.quickMask(state, dst); err == nil {
		return some, nil
	}
	m.slow.Store(true)
	// The more a request has used of its budget, the further back it goes.
	if err := m.turn.Renew(m.ctx, time.Duration(maxWork/10+maxWork-m.left)*unitTime); err != nil {
		return false, err
	}
	some, err := m.try(state, dst, m.left)
	switch {
	case err == nil:
		return some, nil
	case m.ctx.Err() != nil:
		return false, m.ctx.Err()
	}
	return false, ErrTooCostly
}

// quickMask is like mask, but gives up when the token's own share of work is spent.
func (m *Masker) quickMask(state grammar.State, dst []uint32) (bool, error) {
	return m.try(state, dst, tokenWork-m.spent)
}

func (m *Masker) try(state grammar.State, dst []uint32, limit int64) (bool, error) {
	limit = max(0, min(limit, m.left))
	meter := grammar.Meter{Left: limit, Stop: m.ctx.Done()}
	some, err := state.Mask(dst, &meter)
	m.left -= limit - meter.Left
	m.spent += limit - meter.Left
	return some, err
}

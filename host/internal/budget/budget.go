// Package budget shares the host's memory and processors between requests, so
// that no request can starve another.
//
// A server has one [Budget], and opens an [Account] on it for each request. The
// account travels in the request's context. Whoever keeps memory for the request
// first calls [Account.Hold], and whoever computes for it first takes a [Turn].
// Memory that lasts only for a turn is not counted: the number of turns bounds it.
package budget

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
)

// smallBytes is the most that a small request holds. Larger ones leave a quarter
// of the memory free, so that they cannot shut the small ones out.
const smallBytes = 256 << 10

var (
	// ErrFull marks a refusal because other requests hold the memory.
	ErrFull = errors.New("the server is busy")
	// ErrTooLarge marks a refusal that would also come on an idle server.
	ErrTooLarge = errors.New("the request is too large")
)

// LogprobBytes is the memory that the logprobs of one position take, with those
// of the top likeliest tokens, in a list that has room to grow.
func LogprobBytes(top int) int64 { return 64 + 8*int64(top) }

// Budget is the memory and the processors that all requests share.
type Budget struct {
	limit       int64
	short, long *queue

	mu     sync.Mutex
	used   int64
	shared map[any]*sharedValue
}

type sharedValue struct {
	bytes   int64
	holders int
}

// New returns a budget of limit bytes. Short turns and long turns each get up to
// half of the processors.
func New(limit int64) *Budget {
	// A long turn may need a few hundred megabytes while it lasts.
	const maxLongTurns = 4
	half := max(1, runtime.GOMAXPROCS(0)/2)
	return &Budget{limit: limit, short: &queue{free: half}, long: &queue{free: min(half, maxLongTurns)}, shared: map[any]*sharedValue{}}
}

// Used returns the bytes that all accounts hold.
func (b *Budget) Used() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// Account is one request's share of a [Budget]. It is safe for concurrent use. A
// nil Account has no limits, which suits a Go program's own calls.
type Account struct {
	budget *Budget

	// The budget's mutex guards these.
	holdings
	shared map[any]struct{}
	closed bool
}

// holdings is what an account counts. Output is apart from the rest, so that
// nothing else can use up the room that is reserved for it.
type holdings struct{ output, reserved, other int64 }

func (h holdings) total() int64 { return h.other + max(h.output, h.reserved) }

type contextKey struct{}

// Open returns a new account, and a context that carries it. The caller closes it.
func (b *Budget) Open(ctx context.Context) (context.Context, *Account) {
	a := &Account{budget: b}
	return context.WithValue(ctx, contextKey{}, a), a
}

// FromContext returns the account that ctx carries, or nil.
func FromContext(ctx context.Context) *Account {
	a, _ := ctx.Value(contextKey{}).(*Account)
	return a
}

// Hold counts n more bytes, or returns an error that wraps [ErrFull] or
// [ErrTooLarge] and says that they were for what.
func (a *Account) Hold(n int64, what string) error { return a.add(holdings{other: n}, what) }

// Release gives back n bytes that Hold counted.
func (a *Account) Release(n int64) {
	_ = a.Hold(-n, "") // Holding less cannot fail.
}

// ReserveOutput sets n more bytes aside until the account is closed. HoldOutput
// cannot fail while the output fits in them.
func (a *Account) ReserveOutput(n int64) error { return a.add(holdings{reserved: n}, "its output") }

// HoldOutput is like [Account.Hold], for output that the client has yet to get.
func (a *Account) HoldOutput(n int64, what string) error { return a.add(holdings{output: n}, what) }

// ReleaseOutput gives back n bytes that HoldOutput counted.
func (a *Account) ReleaseOutput(n int64) {
	_ = a.HoldOutput(-n, "") // Holding less cannot fail.
}

// HoldShared counts a value of n bytes that many requests may use at once. It
// counts once, until the last account that holds it is closed.
func (a *Account) HoldShared(value any, n int64, what string) error {
	if a == nil {
		return nil
	}
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if _, held := a.shared[value]; held || a.closed {
		return nil
	}
	if b.shared[value] == nil {
		if err := b.take(n, a.total()+n, what); err != nil {
			return err
		}
		b.shared[value] = &sharedValue{bytes: n}
	}
	b.shared[value].holders++
	if a.shared == nil {
		a.shared = map[any]struct{}{}
	}
	a.shared[value] = struct{}{}
	return nil
}

// Close gives back all that the account holds. After it, nothing is counted.
func (a *Account) Close() {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= a.total()
	for value := range a.shared {
		s := b.shared[value]
		if s.holders--; s.holders == 0 {
			b.used -= s.bytes
			delete(b.shared, value)
		}
	}
	a.holdings, a.shared, a.closed = holdings{}, nil, true
}

func (a *Account) add(more holdings, what string) error {
	if a == nil {
		return nil
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	if a.closed {
		return nil
	}
	sum := holdings{a.output + more.output, a.reserved + more.reserved, a.other + more.other}
	if err := a.budget.take(sum.total()-a.total(), sum.total(), what); err != nil {
		return err
	}
	a.holdings = sum
	return nil
}

// take counts n more bytes, for a request that will then have total.
func (b *Budget) take(n, total int64, what string) error {
	ceiling := b.limit
	if total > smallBytes {
		ceiling -= b.limit / 4
	}
	switch {
	case n <= 0:
	case total > b.limit/2:
		return fmt.Errorf("%w: with %s it needs more than %s of memory, which is half of --max-request-memory", ErrTooLarge, what, mebibytes(b.limit/2))
	case b.used+n > ceiling:
		return fmt.Errorf("%w: requests hold %s of the %s of --max-request-memory, which leaves no room for %s. Try again shortly",
			ErrFull, mebibytes(b.used), mebibytes(b.limit), what)
	}
	b.used += n
	return nil
}

func mebibytes(n int64) string { return fmt.Sprintf("%.1f MiB", float64(n)/(1<<20)) }

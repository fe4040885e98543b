package budget

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"
)

// shortTurn is the most that work may be expected to take and not count as long.
const shortTurn = 10 * time.Millisecond

// TextCost estimates the time to parse, render or tokenize a text.
func TextCost(bytes int) time.Duration { return time.Duration(bytes) * 250 * time.Nanosecond }

// Turn is the right to compute on one processor. Go shares processors evenly
// between goroutines, so without turns a hundred busy requests would leave the
// engine's loop one part in a hundred.
//
// Short work and long work wait in separate queues. Nothing may wait for a client
// or for the device during a turn. One goroutine at a time may use a Turn.
type Turn struct {
	account *Account
	queue   *queue // nil between turns
}

// Turn waits until the request may do work that is expected to take cost. The
// only error is the context's.
func (a *Account) Turn(ctx context.Context, cost time.Duration) (*Turn, error) {
	t := &Turn{account: a}
	return t, t.Renew(ctx, cost)
}

// Renew ends the turn, and waits for another.
func (t *Turn) Renew(ctx context.Context, cost time.Duration) error {
	t.End()
	if t.account == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	q := t.account.budget.short
	if cost > shortTurn {
		q = t.account.budget.long
	}
	if err := q.enter(ctx, cost); err != nil {
		return err
	}
	t.queue = q
	return nil
}

// Lengthen makes the turn a long one, if it is short and the work that is now
// expected is not. While it waits, it counts the bytes that the work so far keeps.
func (t *Turn) Lengthen(ctx context.Context, cost time.Duration, bytes int64) error {
	if t.account == nil || cost <= shortTurn || t.queue == t.account.budget.long {
		return nil
	}
	if err := t.account.Hold(bytes, "its prompt"); err != nil {
		return err
	}
	defer t.account.Release(bytes)
	return t.Renew(ctx, cost)
}

// End gives the processor up, unless that has been done.
func (t *Turn) End() {
	if t.queue != nil {
		t.queue.leave()
		t.queue = nil
	}
}

// queue is a semaphore that admits the oldest waiter and the cheapest one
// alternately. So cheap work overtakes a crowd, and costly work is never starved.
type queue struct {
	mu       sync.Mutex
	free     int
	waiting  []*waiter // oldest first
	cheapest bool      // whose turn is next
}

type waiter struct {
	cost     time.Duration
	admitted chan struct{}
}

func (q *queue) enter(ctx context.Context, cost time.Duration) error {
	q.mu.Lock()
	if q.free > 0 {
		q.free--
		q.mu.Unlock()
		return nil
	}
	w := &waiter{cost: cost, admitted: make(chan struct{})}
	q.waiting = append(q.waiting, w)
	q.mu.Unlock()

	select {
	case <-w.admitted:
		return nil
	case <-ctx.Done():
	}
	q.mu.Lock()
	i := slices.Index(q.waiting, w)
	if i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
	}
	q.mu.Unlock()
	if i < 0 {
		q.leave() // It was admitted just as the context ended.
	}
	return ctx.Err()
}

func (q *queue) leave() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.waiting) == 0 {
		q.free++
		return
	}
	next := q.waiting[0]
	if q.cheapest {
		next = slices.MinFunc(q.waiting, func(a, b *waiter) int { return cmp.Compare(a.cost, b.cost) })
	}
	q.cheapest = !q.cheapest
	i := slices.Index(q.waiting, next)
	q.waiting = slices.Delete(q.waiting, i, i+1)
	close(next.admitted)
}

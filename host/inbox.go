package host

import (
	"fmt"
	"math"
	"sync"

	"github.com/belay-engine/belay/plugin"
)

// inbox carries new and aborted samples from any goroutine to the engine's
// loop, without ever making the sender wait for a step.
type inbox struct {
	changed chan struct{} // holds a signal while there may be news
	limit   int           // on open

	mu             sync.Mutex
	added, aborted []*sample
	lastID         plugin.RequestID
	open           int   // samples added and not yet released
	err            error // why no more can be added
}

func newInbox(maxRunning, maxWaiting int) *inbox {
	b := &inbox{changed: make(chan struct{}, 1), limit: math.MaxInt}
	if maxWaiting > 0 {
		b.limit = maxRunning + maxWaiting
	}
	return b
}

// room returns an error unless n more samples could be added now. It lets a
// caller be turned away before its prompts are tokenized.
func (b *inbox) room(n int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.roomLocked(n)
}

func (b *inbox) roomLocked(n int) error {
	switch {
	case b.err != nil:
		return b.err
	case n > b.limit:
		return badRequest("n", "the call asks for %d samples, but the engine holds at most %d at a time (--max-num-seqs and --max-waiting)", n, b.limit)
	case n > b.limit-b.open:
		return fmt.Errorf("%w: %d samples are unfinished, of at most %d. Try again shortly", ErrQueueFull, b.open, b.limit)
	}
	return nil
}

// add numbers the samples and queues them.
func (b *inbox) add(samples []*sample) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.roomLocked(len(samples)); err != nil {
		return err
	}
	for _, s := range samples {
		b.lastID++
		s.request.ID = b.lastID
	}
	b.added = append(b.added, samples...)
	b.open += len(samples)
	signal(b.changed)
	return nil
}

// abort asks for the end of those of the samples that still run.
func (b *inbox) abort(samples []*sample) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err == nil {
		b.aborted = append(b.aborted, samples...)
		signal(b.changed)
	}
}

// take empties the inbox.
func (b *inbox) take() (added, aborted []*sample) {
	b.mu.Lock()
	defer b.mu.Unlock()
	added, aborted, b.added, b.aborted = b.added, b.aborted, nil, nil
	return added, aborted
}

// release notes that a sample has ended.
func (b *inbox) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.open--
}

// openSamples counts the samples that have not ended.
func (b *inbox) openSamples() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.open
}

// close makes every later add fail with err.
func (b *inbox) close(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.err = err
}

package host

import (
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/belay-engine/belay/plugin"
)

// inbox carries new, aborted and masked samples from any goroutine to the engine's
// loop, without ever making the sender wait for a step.
type inbox struct {
	changed chan struct{} // holds a signal while there may be news
	limit   int           // on open

	mu     sync.Mutex
	mail   mail
	lastID plugin.RequestID
	open   int   // places reserved and not yet released
	err    error // why no more can be added
	// sleep is set from when one is asked for until the engine is awake again.
	sleep *sleep
}

// mail is what an inbox holds.
type mail struct {
	added, aborted []*sample
	masked         []maskResult
	adapters       []adapterChange
}

func newInbox(maxRunning, maxWaiting int) *inbox {
	b := &inbox{changed: make(chan struct{}, 1), limit: math.MaxInt}
	if maxWaiting > 0 {
		b.limit = maxRunning + maxWaiting
	}
	return b
}

// reserve takes the places of n samples, so that a call is turned away before its
// prompts are tokenized. The caller then adds the samples, or releases the places.
func (b *inbox) reserve(n int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.err != nil:
		return b.err
	case b.sleep != nil:
		return ErrSleeping
	case n > b.limit:
		return badRequest("n", "the call asks for %d samples, but the engine holds at most %d at a time (--max-num-seqs and --max-waiting)", n, b.limit)
	case n > b.limit-b.open:
		return fmt.Errorf("%w: %d samples are unfinished, of at most %d. Try again shortly", ErrQueueFull, b.open, b.limit)
	}
	b.open += n
	return nil
}

// add numbers samples that have places, and queues them.
func (b *inbox) add(samples []*sample) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err != nil {
		return b.err
	}
	for _, s := range samples {
		b.lastID++
		s.request.ID = b.lastID
		s.request.Call = samples[0].request.ID
	}
	b.mail.added = append(b.mail.added, samples...)
	signal(b.changed)
	return nil
}

// abort asks for the end of those of a stream's samples that still run. If the loop
// has yet to take them they end at once, since a step or a restart may take minutes.
func (b *inbox) abort(stream *Stream, samples []*sample) {
	b.mu.Lock()
	defer b.mu.Unlock()
	waiting := len(b.mail.added)
	b.mail.added = slices.DeleteFunc(b.mail.added, func(s *sample) bool { return s.stream == stream })
	if dropped := waiting - len(b.mail.added); dropped > 0 {
		b.free(dropped)
	} else if b.err == nil {
		b.mail.aborted = append(b.mail.aborted, samples...)
		signal(b.changed)
	}
}

// returnMasked gives a sample back to the loop, with the result of its masking.
func (b *inbox) returnMasked(result maskResult) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.mail.masked = append(b.mail.masked, result)
	signal(b.changed)
}

// changeAdapter queues a change. It fails once the engine has stopped, and a load also while it sleeps.
func (b *inbox) changeAdapter(change adapterChange) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.err != nil:
		return b.err
	case b.sleep != nil && change.verdict != nil:
		return ErrSleeping
	}
	b.mail.adapters = append(b.mail.adapters, change)
	signal(b.changed)
	return nil
}

// take empties the inbox.
func (b *inbox) take() (m mail) {
	b.mu.Lock()
	defer b.mu.Unlock()
	m, b.mail = b.mail, mail{}
	return m
}

// release frees the places of n samples.
func (b *inbox) release(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.free(n)
}

// free needs the mutex. The last place to be freed lets a sleep begin.
func (b *inbox) free(n int) {
	if b.open -= n; b.open == 0 && b.sleep != nil {
		signal(b.changed)
	}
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

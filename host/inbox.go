package host

import (
	"sync"

	"github.com/belay-engine/belay/plugin"
)

// inbox carries new and aborted samples from any goroutine to the engine's
// loop, without ever making the sender wait for a step.
type inbox struct {
	changed chan struct{} // holds a signal while there may be news

	mu             sync.Mutex
	added, aborted []*sample
	lastID         plugin.RequestID
	open           int   // samples added and not yet released
	err            error // why no more can be added
}

func newInbox() *inbox { return &inbox{changed: make(chan struct{}, 1)} }

// add numbers the samples and queues them.
func (b *inbox) add(samples []*sample) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err != nil {
		return b.err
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

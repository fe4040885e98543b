package scheduler

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// A step that is ahead keeps budget for the most drafts that can come, which here is all of it.
func TestDraftsThatNeverComeKeepNobodyWaiting(t *testing.T) {
	cfg := roomy()
	cfg.MaxInFlight, cfg.MaxDrafts, cfg.MaxNumBatchedTokens = 2, 3, 8
	h := newHarness(t, cfg)
	h.worker.cfg.MaxDrafts = 0
	run := func(steps int) {
		for range steps {
			h.complete(h.Schedule())
		}
	}
	h.Add(request(1, 2, 100))
	h.Add(request(2, 2, 100))
	run(4)
	h.Add(request(3, 2, 100))
	run(2)
	assert.Equal(t, 3, h.Stats().Running)
	h.drain()
}

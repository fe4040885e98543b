package host

import (
	"slices"
	"sync"
	"time"

	"github.com/belay-engine/belay/host/internal/scheduler"
	"github.com/belay-engine/belay/plugin"
)

// The loop waits for masks for a quarter of the last step's time, within these
// bounds. A sample whose masks come later sits out the steps until they do.
const (
	minMaskWait = time.Millisecond
	maxMaskWait = 10 * time.Millisecond
)

// masking is the loop's record of the constrained samples that it has lent out.
// A grammar can take any time over a token, so none runs on the loop's goroutine.
type masking struct {
	goroutines sync.WaitGroup
	// awaited holds the samples whose masks the next step waits for.
	awaited map[*sample]bool
	// ready is the buffer behind a step's masks.
	ready []plugin.Mask
}

// maskResult is what became of a constrained sample's progress.
type maskResult struct {
	sample *sample
	out    Output
	// drafts counts the leading drafts that the sample has masks for.
	drafts int
}

// lend pauses a constrained sample, and has another goroutine turn its new tokens
// into text and its next masks.
func (l *loop) lend(s *sample, progress scheduler.Progress) {
	l.scheduler.Pause(progress.ID)
	if !s.masker.Slow() {
		l.masking.awaited[s] = true
	}
	began, ended := l.began, l.ended
	l.masking.goroutines.Go(func() {
		result := maskResult{sample: s}
		err := s.masker.Do(func() error {
			if result.out, _ = s.advance(progress, began, ended); result.out.FinishReason == "" {
				s.masks, result.drafts = s.matcher.AppendDraftMasks(s.masks, progress.NextDrafts)
			}
			return nil
		})
		// If the stream has ended, the loop hears of it as an abort.
		if err == nil && s.stream.work.Err() == nil {
			l.inbox.returnMasked(result)
		}
	})
}

// takeBack sends the output of a sample that was lent, and lets it run again.
func (l *loop) takeBack(result maskResult) {
	s := result.sample
	delete(l.masking.awaited, s)
	if _, open := l.samples[s.request.ID]; open {
		l.scheduler.Resume(s.request.ID, result.drafts)
		l.send(s, result.out)
	}
}

// awaitMasks gives the masks of the last step's tokens a moment, so that their
// samples are in the next step too.
func (l *loop) awaitMasks() {
	if len(l.masking.awaited) == 0 {
		return
	}
	late := time.After(min(max(l.ended.Sub(l.began)/4, minMaskWait), maxMaskWait))
	for len(l.masking.awaited) > 0 {
		select {
		case <-l.inbox.changed:
			l.receive()
		case <-late:
			clear(l.masking.awaited)
		}
	}
}

// masks returns the masks of the step's constrained samples that will get a token.
func (l *loop) masks(step *plugin.Step) []plugin.Mask {
	clear(l.masking.ready)
	masks := l.masking.ready[:0]
	for id, work := range step.Scheduled() {
		if s := l.samples[id]; s.masker != nil && work.NumComputed+work.NumScheduled >= len(s.request.Prompt)+s.generated {
			masks = append(masks, plugin.Mask{ID: id, Words: slices.Clip(s.masks[:(1+len(work.Drafts))*l.maskWords])})
			step.Require(plugin.GrammarMasks)
		}
	}
	l.masking.ready = masks
	return masks
}

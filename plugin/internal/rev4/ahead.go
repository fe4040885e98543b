package rev4

import (
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// outcomes holds what became of each unfinished request in its latest step.
type outcomes map[plugin.RequestID]*outcome

type outcome struct {
	stopTokens []int32
	// computed is where the step left the request if no draft was accepted.
	computed int
	// tokens counts those that it yielded, and drafts are the worker's proposals after them.
	tokens int
	drafts []int32
	ended  bool
}

// complete turns the requests that are ahead into ordinary ones, or takes them out of the step.
func (known outcomes) complete(step *plugin.Step, ahead []int32, masks []plugin.Mask, groups []plugin.CacheGroup) error {
	if len(ahead) == 0 {
		return nil
	}
	if err := shim.CheckColumns(len(step.Cached), shim.Column{Name: "ahead", Len: len(ahead)}); err != nil {
		return err
	}
	kept := step.Cached[:0]
	for i, r := range step.Cached {
		if last := known[r.ID]; ahead[i] == notAhead {
			kept = append(kept, r)
		} else if slices.ContainsFunc(masks, func(m plugin.Mask) bool { return m.ID == r.ID }) {
			return fmt.Errorf("request %d is ahead, but has a mask", r.ID)
		} else if last == nil || !last.ended {
			if err := last.complete(&r, int(ahead[i]), groups); err != nil {
				return fmt.Errorf("request %d is ahead, but %w", r.ID, err)
			}
			kept = append(kept, r)
		}
	}
	step.Cached = kept
	return nil
}

func (last *outcome) complete(r *plugin.CachedRequest, maxDrafts int, groups []plugin.CacheGroup) error {
	switch {
	case last == nil || last.tokens == 0:
		return errors.New("no step has just given it a token")
	case r.NumComputed != last.computed:
		return fmt.Errorf("it starts at position %d, and its last step ended at %d", r.NumComputed, last.computed)
	case maxDrafts < 0 || r.NumScheduled != 1 || len(r.Drafts) > 0 || r.Resumed:
		return errors.New("it is resumed, or has other work than one token and a count of drafts")
	}
	accepted := last.tokens - 1
	r.Drafts = slices.Clone(last.drafts[:min(len(last.drafts), maxDrafts)])
	r.NumComputed, r.NumOutput, r.NumScheduled = r.NumComputed+accepted, r.NumOutput+accepted, 1+len(r.Drafts)
	for i, blocks := range r.Blocks[:min(len(r.Blocks), len(groups))] {
		if groups[i].Kind != plugin.RecurrentState {
			continue
		}
		if len(blocks) <= max(accepted, maxDrafts) {
			return fmt.Errorf("cache group %d has only %d blocks for its states", i, len(blocks))
		}
		blocks[0], blocks[accepted] = blocks[accepted], blocks[0]
		r.Blocks[i] = slices.Concat(blocks[:1], blocks[:r.NumScheduled])
	}
	return nil
}

// record notes the results of a step. out is nil if it was empty.
func (known outcomes) record(step *plugin.Step, out *plugin.Output, drafts []plugin.Draft) {
	for _, id := range step.Finished {
		delete(known, id)
	}
	for i := range step.New {
		known[step.New[i].ID] = &outcome{stopTokens: step.New[i].Sampling.StopTokens}
	}
	if out == nil {
		return
	}
	// A worker is another vendor's code, and may name a request that is not there.
	for id, work := range step.Scheduled() {
		if o := known[id]; o != nil {
			o.computed, o.tokens, o.drafts = work.NumComputed+work.NumScheduled-len(work.Drafts), 0, o.drafts[:0]
		}
	}
	for i := range out.Requests {
		if result := &out.Requests[i]; known[result.ID] != nil {
			o := known[result.ID]
			o.tokens = len(result.Tokens)
			o.ended = result.Failure != "" || slices.ContainsFunc(result.Tokens, func(token int32) bool { return slices.Contains(o.stopTokens, token) })
		}
	}
	for _, draft := range drafts {
		if o := known[draft.ID]; o != nil {
			o.drafts = append(o.drafts[:0], draft.Tokens...)
		}
	}
}

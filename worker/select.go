package worker

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
)

// selection reads from the device what the sampler needs of a step's logits.
type selection struct {
	selector device.Selector
	// onDevice is true if the device reduces the logits itself, and false if
	// selector is a [rowReader].
	onDevice bool
	wants    []device.Want // by row of logits
}

func newSelection(dev device.Device) selection {
	if selector, ok := dev.(device.Selector); ok {
		return selection{selector: selector, onDevice: true}
	}
	return selection{selector: &rowReader{dev: dev}}
}

// sampleTokens waits for the logits, and picks tokens for each request that has
// finished its prefill. If the device's selection is not enough to decide a token,
// it reads that request's whole rows in a second wait.
func (r *runner) sampleTokens() error {
	if !r.samples {
		return r.dev.Sync()
	}
	r.chooseWants()
	logits := r.forward.results.logits.Slice(0, len(r.selection.wants))
	for undecided := true; undecided; {
		selected, err := r.selection.selector.Select(logits, r.selection.wants)
		if err != nil {
			return err
		}
		undecided = false
		end := 0
		for row, req := range r.states.batch.Rows() {
			start := end
			end += 1 + len(req.Drafts)
			result, next := &r.output.Requests[row], device.WantNothing
			switch r.selection.wants[start].Kind {
			case device.WantNothing:
			case device.WantRow:
				r.pickTokens(result, req, selected[start:end], r.output.masks[row])
			default:
				if !r.pickSelected(result, req, selected[start:end]) {
					next, undecided = device.WantRow, true
				}
			}
			for i := start; i < end; i++ {
				r.selection.wants[i] = device.Want{Kind: next}
			}
		}
	}
	return nil
}

func (r *runner) chooseWants() {
	r.selection.wants = r.selection.wants[:0]
	for row, req := range r.states.batch.Rows() {
		want := device.Want{Kind: device.WantRow}
		if !req.Yields() {
			want.Kind = device.WantNothing
		} else if r.selection.onDevice {
			want = req.Controls.Want(len(req.Tokens), r.output.masks[row] != nil)
		}
		for range 1 + len(req.Drafts) {
			r.selection.wants = append(r.selection.wants, want)
		}
	}
}

// pickSelected does what pickTokens does, from the device's selection instead of
// whole rows. If that is not enough, it changes nothing and reports false.
func (r *runner) pickSelected(result *plugin.RequestOutput, req *batch.Request, rows []device.Selection) bool {
	out := &r.output
	first := len(out.tokens)
	for i, row := range rows {
		token, ok := r.sampler.PickFrom(row, req.Controls, len(req.Tokens)+i)
		if !ok {
			out.tokens = out.tokens[:first]
			return false
		}
		out.tokens = append(out.tokens, token)
		if i == len(req.Drafts) || token != req.Drafts[i] {
			break
		}
	}
	result.Tokens = since(out.tokens, first)
	req.Tokens = append(req.Tokens, result.Tokens...)
	return true
}

// profileSelection runs each kind of reduction once, so that a [device.Profiler]
// can size its scratch memory.
func (r *runner) profileSelection(logits device.Tensor) error {
	if !r.selection.onDevice || r.states.bounds.pools {
		return nil
	}
	for _, want := range []device.Want{{Kind: device.WantBest}, {Kind: device.WantLikeliest, Temperature: 1}} {
		if _, err := r.selection.selector.Select(logits, slices.Repeat([]device.Want{want}, logits.Rows)); err != nil {
			return err
		}
	}
	return nil
}

// rowReader is the [device.Selector] of a device that has none. It always returns
// whole rows.
type rowReader struct {
	dev  device.Device
	rows []device.Selection
}

func (s *rowReader) Select(logits device.Tensor, _ []device.Want) ([]device.Selection, error) {
	values, err := s.dev.Read(logits)
	if err != nil {
		return nil, err
	}
	s.rows = s.rows[:0]
	for i := range logits.Rows {
		s.rows = append(s.rows, device.Selection{Logits: values[i*logits.Cols : (i+1)*logits.Cols]})
	}
	return s.rows, nil
}

package worker

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
)

// selection is how a runner gets at its logits.
type selection struct {
	selector device.Selector
	// reduces says that the selector is the device's own, not a [rowReader].
	reduces bool
	wants   []device.Want // by row of logits
}

func newSelection(dev device.Device) selection {
	if selector, ok := dev.(device.Selector); ok {
		return selection{selector: selector, reduces: true}
	}
	return selection{selector: &rowReader{dev: dev}}
}

// pickAll waits for the logits, and picks the tokens of each request that yields.
// It waits again, for whole rows, if what the device selected leaves a pick open.
func (r *runner) pickAll() error {
	if r.follows {
		return r.dev.Sync()
	}
	r.planWants()
	logits := r.held.logits.Slice(0, len(r.wants))
	for open := true; open; {
		selected, err := r.selector.Select(logits, r.wants)
		if err != nil {
			return err
		}
		open = false
		end := 0
		for row, req := range r.batch.Rows() {
			start := end
			end += 1 + len(req.Drafts)
			result, next := &r.output.Requests[row], device.WantNothing
			switch r.wants[start].Kind {
			case device.WantNothing:
			case device.WantRow:
				r.pickTokens(result, req, selected[start:end], r.output.masks[row])
			default:
				if !r.pickSelected(result, req, selected[start:end]) {
					next, open = device.WantRow, true
				}
			}
			for i := start; i < end; i++ {
				r.wants[i] = device.Want{Kind: next}
			}
		}
	}
	return nil
}

func (r *runner) planWants() {
	r.wants = r.wants[:0]
	for row, req := range r.batch.Rows() {
		want := device.Want{Kind: device.WantRow}
		if !req.Yields() {
			want.Kind = device.WantNothing
		} else if r.reduces {
			want = req.Controls.Want(len(req.Tokens), r.output.masks[row] != nil)
		}
		for range 1 + len(req.Drafts) {
			r.wants = append(r.wants, want)
		}
	}
}

// pickSelected is pickTokens on less than whole rows. If that is too little, it
// changes nothing and reports false.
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

// profileSelection shows a [device.Profiler] each reduction on the given logits.
func (r *runner) profileSelection(logits device.Tensor) error {
	if !r.reduces {
		return nil
	}
	for _, want := range []device.Want{{Kind: device.WantBest}, {Kind: device.WantLikeliest, Temperature: 1}} {
		if _, err := r.selector.Select(logits, slices.Repeat([]device.Want{want}, logits.Rows)); err != nil {
			return err
		}
	}
	return nil
}

// rowReader gives whole rows, whatever is wanted.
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

package worker

import "github.com/belay-engine/belay/plugin"

// feed gives a drafter the state that each of its tokens reads. The first step after one of
// its target's reads the target's at the same position. Any later one reads its own, from
// the position before.
func (r *runner) feed() {
	fromTarget := r.target.launches != r.targetLaunches
	rows, requests := r.parts.indices.reset()[:len(r.inputs.Tokens)], r.states.batch.Rows()
	clear(rows)
	for i, req := range requests {
		offset := req.RowOffset - 1
		if fromTarget {
			offset = r.target.states.requests[req.ID].RowOffset
		}
		for j := range req.NumScheduled {
			rows[r.inputs.Attention.FirstToken(i)+j] = int32(offset + req.NumComputed + j)
		}
	}
	// A dummy step takes the longer way, which profiling must see.
	r.model.Feed(fromTarget || len(requests) == 0, r.parts.indices.stage(rows).Tokens)
	r.targetLaunches = r.target.launches
}

// noteRows records where the step that was just launched has each request's hidden states.
func (r *runner) noteRows() {
	r.launches++
	for i, req := range r.states.batch.Rows() {
		req.RowOffset = r.inputs.Attention.FirstToken(i) - req.NumComputed
	}
}

func (r *runner) rewrite(id plugin.RequestID, from int, tokens []int32, computed int) {
	req := r.states.requests[id]
	req.Truncate(from)
	req.Tokens, req.NumComputed = append(req.Tokens, tokens...), computed
}

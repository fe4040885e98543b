package worker

import (
	"cmp"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// runLargestSteps runs the model eagerly on dummy inputs, before there is a KV
// cache, so that a [device.Profiler] sees every operator at its largest.
func (r *runner) runLargestSteps() error {
	if tower := r.model.Tower(); tower != nil {
		tower.RunLargest(r.stageCount)
		if err := cmp.Or(r.fallbackErr(), r.dev.Sync()); err != nil {
			return err
		}
	}
	var tallest device.Tensor
	for _, rows := range largestSteps(r.cfg) {
		r.inputs.prepareDummy(rows, r.states.batch)
		r.stage()
		r.runEagerly()
		if r.forward.results.logits.Rows > tallest.Rows {
			tallest = r.forward.results.logits
		}
		if hidden := r.forward.results.hidden; r.hasLogits() {
			r.model.Logits(hidden.Slice(0, min(promptSliceRows(r.cfg), hidden.Rows)))
		}
		if err := cmp.Or(r.fallbackErr(), r.dev.Sync()); err != nil {
			return err
		}
	}
	return r.profileSelection(tallest)
}

// largestSteps lists the extremes of each attention state: a full token budget
// in the fewest requests and in the most, at both ends of the context.
func largestSteps(cfg plugin.Config) [][]attention.Row {
	seqs, length := cfg.MaxNumSeqs, cfg.MaxModelLen
	// spread divides the tokens evenly among reqs requests. None gets more than each.
	spread := func(tokens, reqs, each int, row func(n int) attention.Row) []attention.Row {
		tokens = min(tokens, reqs*each)
		rows := make([]attention.Row, reqs)
		for i := range rows {
			rows[i] = row((tokens + i) / reqs)
		}
		return rows
	}
	first := func(n int) attention.Row { return attention.Row{Scheduled: n} }
	last := func(n int) attention.Row { return attention.Row{Computed: length - n, Scheduled: n} }
	drafted := func(n int) attention.Row { return attention.Row{Computed: length - n, Scheduled: n, Drafts: n - 1} }

	budget, chunk := cfg.MaxNumBatchedTokens, max(length-1, 1)
	fewest := func(each int) int { return min((budget+each-1)/each, seqs) }
	steps := [][]attention.Row{
		spread(budget, 1, length, first),
		spread(budget, fewest(length), length, first),
		spread(budget, seqs, length, first),
		spread(budget, 1, chunk, last),
		spread(budget, fewest(chunk), chunk, last),
		spread(budget, seqs, chunk, last),
		spread(budget, seqs, 1, last),
	}
	if drafts := cfg.NumSpeculativeTokens; drafts > 0 {
		steps = append(steps, spread(budget, seqs, min(1+drafts, chunk), drafted))
	}
	return steps
}

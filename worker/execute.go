package worker

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/program"
)

// forwardPass holds the inputs and results of the model's run on the current step.
type forwardPass struct {
	staged Staged
	// metadata holds, for each layer, its group's plan.
	metadata []attention.Metadata
	results  results

	// eager is runEagerly, bound once so that a step allocates nothing.
	eager func()
	// hiddenByRows and logitsByRows remember where steps of each size leave
	// their results, since an executor need not call eager again.
	hiddenByRows, logitsByRows map[int]device.Tensor
}

// results are a step's hidden states, a row per token, and its logits, a row
// per logits index.
type results struct{ hidden, logits device.Tensor }

// execute is the third stage: it enqueues the model on the prepared inputs.
func (r *runner) execute() error {
	if r.parts.executor == nil {
		r.stage()
		if len(r.inputs.LogitsIndices) < len(r.inputs.Tokens) && !r.scoresPrompts() {
			r.runForLogits()
		} else {
			r.runEagerly()
		}
		return nil
	}
	m := &r.inputs.groups[0].Attention
	numReqs := r.parts.executor.Pad(m)
	most := min(r.cfg.MaxNumSeqs, m.NumReqs+r.cfg.MaxNumBatchedTokens-m.NumInputTokens)
	if numReqs < m.NumReqs || numReqs > most {
		return fmt.Errorf("the executor pads the step to %d requests, but it must have from %d to %d", numReqs, m.NumReqs, most)
	}
	r.inputs.pad(numReqs, r.states.batch)
	return r.runWithExecutor()
}

func (r *runner) stage() {
	first := true
	for i, g := range r.parts.groups {
		in := &r.inputs.groups[i]
		if g.adapter != nil {
			if staged := g.adapter.Stage(in); first {
				r.forward.staged, first = staged, false
			}
		}
		plan := g.backend.Plan(&in.Attention)
		for _, layer := range g.layers {
			r.forward.metadata[layer] = plan
		}
	}
}

func (r *runner) modelBatch() program.Batch {
	return program.Batch{Tokens: r.forward.staged.Tokens, Positions: r.forward.staged.Positions, Caches: r.caches, Metadata: r.forward.metadata}
}

func (r *runner) runEagerly() {
	hidden := r.model.Forward(r.modelBatch())
	r.forward.results = results{hidden, r.model.Logits(r.model.Gather(hidden, r.forward.staged.LogitsIndices))}
}

// runForLogits runs the model, but finishes only the tokens that need logits. Prompt
// logprobs need the hidden states of the others. An executor never gets this
// variant, because a captured graph must serve steps with and without them.
func (r *runner) runForLogits() {
	b := r.modelBatch()
	b.Keep = r.forward.staged.LogitsIndices
	r.forward.results = results{logits: r.model.Logits(r.model.Forward(b))}
}

// scoresPrompts reports whether a request may be due prompt logprobs in this step.
func (r *runner) scoresPrompts() bool {
	return slices.ContainsFunc(r.states.batch.Rows(), func(req *batch.Request) bool {
		return req.PromptLogprobs.Wanted && req.NumComputed < req.NumPrompt
	})
}

// runWithExecutor has the executor enqueue the padded step.
func (r *runner) runWithExecutor() error {
	r.stage()
	tokens, sampled := len(r.inputs.Tokens), len(r.inputs.LogitsIndices)
	r.forward.results = results{r.forward.hiddenByRows[tokens], r.forward.logitsByRows[sampled]}
	r.parts.executor.Forward(&r.inputs.groups[0].Attention, r.forward.metadata[0], r.forward.eager)
	if r.forward.results.hidden.Rows == 0 || r.forward.results.logits.Rows == 0 {
		return fmt.Errorf("the executor did not run the model, and never has on a step of %d tokens", tokens)
	}
	r.forward.hiddenByRows[tokens], r.forward.logitsByRows[sampled] = r.forward.results.hidden, r.forward.results.logits
	return nil
}

// runDummy runs a DecodeOnly step that has only padding requests, and waits for it.
func (r *runner) runDummy(numReqs int) error {
	if numReqs < 1 || numReqs > r.cfg.MaxNumSeqs {
		return fmt.Errorf("the executor asks for a dummy step of %d requests, but it must have from 1 to %d", numReqs, r.cfg.MaxNumSeqs)
	}
	r.states.clearBatch()
	r.inputs.prepare(r.states.batch)
	r.inputs.Attention.State = attention.DecodeOnly
	r.inputs.pad(numReqs, r.states.batch)
	if err := r.runWithExecutor(); err != nil {
		return err
	}
	return cmp.Or(r.fallbackErr(), r.dev.Sync())
}

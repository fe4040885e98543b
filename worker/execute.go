package worker

import (
	"fmt"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/model"
)

// forward is the model's run on the current step.
type forward struct {
	staged Staged
	plan   attention.Metadata
	held   results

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
	if r.executor == nil {
		r.stage()
		if len(r.inputs.LogitsIndices) < len(r.inputs.Tokens) && !r.scoresPrompts() {
			r.runForLogits()
		} else {
			r.runEagerly()
		}
		return nil
	}
	m := &r.inputs.Attention
	numReqs := r.executor.Pad(m)
	most := min(r.cfg.MaxNumSeqs, m.NumReqs+r.cfg.MaxNumBatchedTokens-m.NumInputTokens)
	if numReqs < m.NumReqs || numReqs > most {
		return fmt.Errorf("the executor pads the step to %d requests, but it must have from %d to %d", numReqs, m.NumReqs, most)
	}
	r.inputs.pad(numReqs, r.batch.Table())
	return r.delegate()
}

func (r *runner) stage() {
	r.staged = r.adapter.Stage(&r.inputs.Inputs)
	r.plan = r.backend.Plan(&r.inputs.Attention)
}

func (r *runner) modelBatch() model.Batch {
	return model.Batch{
		Tokens: r.staged.Tokens, Positions: r.staged.Positions,
		Attention: r.backend, Caches: r.caches, Metadata: r.plan,
	}
}

func (r *runner) runEagerly() {
	hidden := r.model.Forward(r.modelBatch())
	r.held = results{hidden, r.model.Logits(r.model.Gather(hidden, r.staged.LogitsIndices))}
}

// runForLogits is runEagerly without the hidden states that only prompt logprobs
// read. An executor is never given it, as a replay must serve either kind of step.
func (r *runner) runForLogits() {
	b := r.modelBatch()
	b.Keep = r.staged.LogitsIndices
	r.held = results{logits: r.model.Logits(r.model.Forward(b))}
}

// scoresPrompts reports whether a request may be due prompt logprobs in this step.
func (r *runner) scoresPrompts() bool {
	return slices.ContainsFunc(r.batch.Rows(), func(req *batch.Request) bool {
		return req.PromptLogprobs.Wanted && req.NumComputed < req.NumPrompt
	})
}

// delegate has the executor enqueue the padded step.
func (r *runner) delegate() error {
	r.stage()
	tokens, sampled := len(r.inputs.Tokens), len(r.inputs.LogitsIndices)
	r.held = results{r.hiddenByRows[tokens], r.logitsByRows[sampled]}
	r.executor.Forward(&r.inputs.Attention, r.plan, r.eager)
	if r.held.hidden.Rows == 0 || r.held.logits.Rows == 0 {
		return fmt.Errorf("the executor did not run the model, and never has on a step of %d tokens", tokens)
	}
	r.hiddenByRows[tokens], r.logitsByRows[sampled] = r.held.hidden, r.held.logits
	return nil
}

// runDummy runs a DecodeOnly step of padding alone, and waits for it.
func (r *runner) runDummy(numReqs int) error {
	if numReqs < 1 || numReqs > r.cfg.MaxNumSeqs {
		return fmt.Errorf("the executor asks for a dummy step of %d requests, but it must have from 1 to %d", numReqs, r.cfg.MaxNumSeqs)
	}
	r.vacate()
	r.inputs.prepare(r.batch)
	r.inputs.Attention.State = attention.DecodeOnly
	r.inputs.pad(numReqs, r.batch.Table())
	if err := r.delegate(); err != nil {
		return err
	}
	return r.dev.Sync()
}

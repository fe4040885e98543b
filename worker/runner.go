package worker

import (
	"cmp"
	"fmt"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/sampler"
)

// runner is the common model runner. A step has four stages, each in its own
// file: update states, prepare inputs, execute and sample.
type runner struct {
	cfg    plugin.Config
	dev    device.Device
	model  model
	parts  parts
	caches []attention.Cache
	// samples is true on rank 0 only. The other ranks receive its tokens through
	// acceptTokens.
	samples bool

	states    *states
	inputs    *inputBuilder
	forward   forwardPass
	selection selection
	sampler   *sampler.Sampler
	output    outputBuilder
}

func newRunner(dev device.Device, m model, made parts, s *settings) *runner {
	shape := shapeOf(s.cfg, made.layout)
	r := &runner{
		dev: dev, model: m, parts: made, cfg: s.cfg, samples: s.rank == 0,
		states: newStates(shape, bounds{
			vocabSize:    s.model.VocabSize,
			maxDrafts:    s.cfg.NumSpeculativeTokens,
			capabilities: s.description.Capabilities,
		}),
		inputs:    newInputBuilder(shape, s.cfg.ChunkedPrefill),
		selection: newSelection(dev),
		sampler:   sampler.New(s.model.VocabSize),
	}
	r.forward = forwardPass{eager: r.runEagerly, hiddenByRows: map[int]device.Tensor{}, logitsByRows: map[int]device.Tensor{}}
	return r
}

// setCache gives the runner the KV pool and the host's bounds on a step. It returns
// the further limits that the attention backend needs.
func (r *runner) setCache(caches []attention.Cache, cfg plugin.CacheConfig) plugin.Limits {
	r.caches = caches
	b := &r.states.bounds
	b.numBlocks, b.maxNumSeqs, b.maxTokens, b.maxModelLen = cfg.NumBlocks, cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens, cfg.MaxModelLen
	if r.parts.layout.CountsSharedBlocks {
		b.maxBlocksPerStep = cfg.NumBlocks
	}
	return plugin.Limits{MaxBlocksPerStep: b.maxBlocksPerStep}
}

// launch runs the first three stages, and leaves the logits on the device for sample.
func (r *runner) launch(step *plugin.Step) error {
	if err := r.states.update(step); err != nil {
		return plugin.Refuse("step %d: %w", step.ID, err)
	}
	if step.Empty() {
		return nil
	}
	r.output.reset(step.ID)
	r.inputs.prepare(r.states.batch)
	if err := cmp.Or(r.execute(), r.model.Err()); err != nil {
		return fmt.Errorf("step %d: %w", step.ID, err)
	}
	return nil
}

func shapeOf(cfg plugin.Config, layout attention.Layout) batch.Shape {
	return batch.Shape{
		MaxNumSeqs: cfg.MaxNumSeqs, MaxNumBatchedTokens: cfg.MaxNumBatchedTokens, MaxModelLen: cfg.MaxModelLen,
		BlockSize: cfg.BlockSize, KernelBlockSize: layout.KernelBlockSize,
	}
}

// maxLogitsRows returns the most tokens of one step that are sampled from.
func maxLogitsRows(cfg plugin.Config) int {
	return min(cfg.MaxNumSeqs*(1+cfg.NumSpeculativeTokens), cfg.MaxNumBatchedTokens)
}

// promptSliceRows returns how many positions of a prompt are scored at once.
func promptSliceRows(cfg plugin.Config) int { return min(64, cfg.MaxNumBatchedTokens) }

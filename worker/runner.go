package worker

import (
	"fmt"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/model"
	"github.com/belay-engine/belay/worker/internal/sampler"
)

// runner is the common model runner. A step has four stages, each in its own
// file: update states, prepare inputs, execute and sample.
type runner struct {
	dev   device.Device
	model model.Model
	parts
	cfg    plugin.Config
	caches []attention.Cache
	// follows says that another rank picks the tokens, and each sample needs a follow.
	follows bool

	*states
	inputs *inputBuilder
	forward
	selection
	sampler *sampler.Sampler
	output  outputBuilder
}

func newRunner(dev device.Device, m model.Model, made parts, p *plan) *runner {
	shape := shapeOf(p.cfg, made.layout)
	r := &runner{
		dev: dev, model: m, parts: made, cfg: p.cfg, follows: p.rank > 0,
		states: newStates(shape, bounds{
			vocabSize:    p.model.VocabSize,
			maxDrafts:    p.cfg.NumSpeculativeTokens,
			capabilities: p.description.Capabilities,
		}),
		inputs:    newInputBuilder(shape, p.cfg.ChunkedPrefill),
		selection: newSelection(dev),
		sampler:   sampler.New(p.model.VocabSize),
	}
	r.forward = forward{eager: r.runEagerly, hiddenByRows: map[int]device.Tensor{}, logitsByRows: map[int]device.Tensor{}}
	return r
}

// attach hands over the KV pool, and the bounds that the host will keep to.
func (r *runner) attach(caches []attention.Cache, cfg plugin.CacheConfig) {
	r.caches = caches
	b := &r.bounds
	b.numBlocks, b.maxNumSeqs, b.maxTokens, b.maxModelLen = cfg.NumBlocks, cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens, cfg.MaxModelLen
	if r.layout.CountsSharedBlocks {
		b.maxBlocksPerStep = cfg.NumBlocks
	}
}

// start runs the first three stages, and holds the logits for sample.
func (r *runner) start(step *plugin.Step) error {
	if err := r.update(step); err != nil {
		return plugin.Refuse("step %d: %w", step.ID, err)
	}
	if step.Empty() {
		return nil
	}
	r.output.reset(step.ID)
	r.inputs.prepare(r.batch)
	if err := r.execute(); err != nil {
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

// promptSliceRows returns how many prompt positions have logits at a time.
func promptSliceRows(cfg plugin.Config) int { return min(64, cfg.MaxNumBatchedTokens) }

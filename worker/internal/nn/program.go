package nn

import (
	"fmt"
	"reflect"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/quant"
	"github.com/belay-engine/belay/worker/internal/rope"
)

// Limits size a model's buffers.
type Limits struct {
	// MaxTokens bounds a batch, MaxLogitsRows the rows of one call of Gather or
	// Logits, and MaxPositions the length of a request.
	MaxTokens, MaxLogitsRows, MaxPositions int
	// DType is the type that the model runs in, as for [quant.Checkpoint.WidenTo].
	DType plugin.DType
}

// Batch is the input of one run of a model.
type Batch struct {
	// Tokens and Positions are index tensors, with a row per token.
	Tokens, Positions device.Tensor
	// Caches and Metadata have an entry for each of [Shape.Mixers]. A cache is nil
	// while profiling.
	Caches   []attention.Cache
	Metadata []attention.Metadata
	// Keep, unless it has no rows, lists the only tokens whose hidden states are
	// wanted. The others stop after the last attention.
	Keep device.Tensor
}

// step is what an operator needs besides its operands.
type step struct {
	operators
	Batch
	hidden device.Tensor
}

// Program is a loaded model. Its methods only enqueue, and allocate nothing, unless
// they use the fallback. Each returns a view of a buffer of its own, which its next
// call overwrites.
type Program struct {
	step step
	// all computes every token, and keeping only those of [Batch.Keep].
	all, keeping []instruction

	head device.Linear
	// ownLogits is for the rank's share of the vocabulary, if there are several ranks.
	gathered, ownLogits, logits device.Tensor
	// out carries the head's result: a slice literal would escape to the heap.
	out [1]device.Tensor
}

// Load copies the rank's weights to dev, and allocates every buffer that the model
// will use. backends has an entry for each of [Shape.Mixers]. A model loads once.
// After an error, closing dev frees what was made.
func (m *Model) Load(file *quant.Checkpoint, dev device.Device, backends []attention.Group, limits Limits) (*Program, error) {
	if min(limits.MaxTokens, limits.MaxLogitsRows, limits.MaxPositions) < 1 || limits.MaxPositions > rope.MaxContext {
		return nil, fmt.Errorf("cannot size a model for %d tokens a step, %d rows of logits and %d positions (at most %d)",
			limits.MaxTokens, limits.MaxLogitsRows, limits.MaxPositions, rope.MaxContext)
	}
	if _, err := Fallbacks(reflect.TypeOf(dev), m.shape.Optional); err != nil {
		return nil, fmt.Errorf("the plugin cannot run the model: %w", err)
	}
	file.WidenTo(limits.DType)
	l := m.newLoader(file)
	l.operators, l.backends, l.limits = newOperators(dev), backends, limits
	if file.Scheme().Name != "" && l.w8a8 == nil {
		return nil, fmt.Errorf("the checkpoint is quantized, but the plugin's device, a %T, is not a device.W8A8", dev)
	}
	if err := m.loadWeights(l); err != nil {
		return nil, err
	}
	p := &Program{step: step{operators: l.operators}, head: m.head.own.weights}
	if err := m.allocate(p, limits); err != nil {
		return nil, err
	}
	return p, nil
}

func (m *Model) allocate(p *Program, limits Limits) (err error) {
	dev := p.step.dev
	activations := buffers{dev: dev, rows: limits.MaxTokens, byWidth: map[int][]device.Tensor{}}
	if p.all, err = activations.assign(m.nodes); err != nil {
		return err
	}
	if p.keeping, err = activations.assign(keepRows(m.nodes)); err != nil {
		return err
	}
	if p.gathered, err = newBuffer(dev, limits.MaxLogitsRows, m.shape.HiddenSize); err != nil {
		return err
	}
	if p.logits, err = newBuffer(dev, limits.MaxLogitsRows, m.shape.VocabSize); err == nil && m.layout.Place.Size > 1 {
		p.ownLogits, err = newBuffer(dev, limits.MaxLogitsRows, m.head.own.parts[0].rows.size())
	}
	return err
}

// Forward returns the hidden states that the head reads: a row per token, or per
// entry of [Batch.Keep].
func (p *Program) Forward(b Batch) device.Tensor {
	p.step.Batch = b
	list := p.all
	if b.Keep.Rows > 0 {
		list = p.keeping
	}
	for _, ins := range list {
		for i, kept := range ins.kept {
			if ins.operands[i].Rows = b.Tokens.Rows; kept {
				ins.operands[i].Rows = b.Keep.Rows
			}
		}
		ins.op.run(&p.step, ins.operands[:ins.outs], ins.operands[ins.outs:])
	}
	return p.step.hidden
}

// Gather returns the listed rows of hidden: at most [Limits.MaxLogitsRows].
func (p *Program) Gather(hidden, rows device.Tensor) device.Tensor {
	out := p.gathered.Slice(0, rows.Rows)
	p.step.dev.Gather(out, hidden, rows)
	return out
}

// Logits returns the logits of at most [Limits.MaxLogitsRows] hidden states:
// Gather's result, or a slice of Forward's.
func (p *Program) Logits(hidden device.Tensor) device.Tensor {
	logits, shared := p.logits.Slice(0, hidden.Rows), p.ownLogits.Rows > 0
	if p.out[0] = logits; shared {
		p.out[0] = p.ownLogits.Slice(0, hidden.Rows)
	}
	p.step.dev.Linear(p.out[:], hidden, p.head)
	if shared {
		p.step.rank.AllGather(logits, p.out[0])
	}
	return logits
}

// Err returns any error that the device reported to the fallback since the last
// call. The device's next Sync does not repeat it.
func (p *Program) Err() error {
	if p.step.fallback == nil {
		return nil
	}
	return p.step.fallback.Err()
}

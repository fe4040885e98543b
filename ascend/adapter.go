//go:build linux && cgo

package ascend

import (
	"cmp"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker"
)

// adapter copies a step's arrays through pinned memory to device buffers whose
// addresses never change.
type adapter struct {
	// pool is nil in a model without ordinary attention, and in an adapter for further indices.
	pool                  *pool
	attentionOnly         bool
	tokens, logitsIndices mirror[int32]
	// The RoPE operator takes no other type.
	positions mirror[int64]
}

func newAdapter(d *dev, b attention.Backend, shape worker.BatchShape) (worker.BatchAdapter, error) {
	a := &adapter{attentionOnly: shape.AttentionOnly}
	if b != nil {
		a.pool = &b.(*backend).pool
		if err := a.pool.reserve(shape.MaxNumBatchedTokens, shape.MaxNumSeqs, shape.BlockTableStride); err != nil {
			return nil, err
		}
	}
	if a.attentionOnly {
		return a, nil
	}
	return a, cmp.Or(
		a.tokens.reserve(d, plugin.Int32, shape.MaxNumBatchedTokens),
		a.positions.reserve(d, plugin.Int64, shape.MaxNumBatchedTokens),
		a.logitsIndices.reserve(d, plugin.Int32, shape.MaxLogitsRows),
	)
}

func (a *adapter) Stage(in *worker.Inputs) worker.Staged {
	step := &in.Attention
	if a.pool != nil {
		step.Device = a.pool.stage(step)
	}
	if a.attentionOnly {
		return worker.Staged{}
	}
	for i, position := range step.Positions {
		a.positions.host[i] = int64(position)
	}
	return worker.Staged{
		Tokens:        a.tokens.send(copy(a.tokens.host, in.Tokens)),
		Positions:     a.positions.send(len(step.Positions)),
		LogitsIndices: a.logitsIndices.send(copy(a.logitsIndices.host, in.LogitsIndices)),
	}
}

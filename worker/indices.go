package worker

import "github.com/belay-engine/belay/plugin/device"

// indexStager makes index tensors of arrays that are not among a step's [Inputs], with an
// adapter of its own. A model has one such array in a run.
type indexStager struct {
	adapter BatchAdapter
	inputs  Inputs
}

func newIndexStager(newAdapter func(BatchShape) (BatchAdapter, error), rows int) (*indexStager, error) {
	adapter, err := newAdapter(BatchShape{MaxNumSeqs: 1, MaxNumBatchedTokens: rows, MaxLogitsRows: 1, BlockTableStride: 1})
	return &indexStager{adapter, Inputs{Tokens: make([]int32, 0, rows), LogitsIndices: []int32{0}}}, err
}

// reset returns an empty array to append the indices to.
func (s *indexStager) reset() []int32 { return s.inputs.Tokens[:0] }

// stage returns the indices both as tokens and as positions, which a device may give different types.
func (s *indexStager) stage(indices []int32) Staged {
	s.inputs.Tokens, s.inputs.Attention.Positions = indices, indices
	s.inputs.Attention.NumInputTokens, s.inputs.Attention.NumActualTokens = len(indices), len(indices)
	return s.adapter.Stage(&s.inputs)
}

// stageTokenTypes returns each token's type. A dummy step has only zeros.
func (r *runner) stageTokenTypes() device.Tensor {
	types := r.parts.indices.reset()[:len(r.inputs.Tokens)]
	clear(types)
	for i, req := range r.states.batch.Rows() {
		copy(types[r.inputs.Attention.QueryStartLoc[i]:], req.TokenTypes)
	}
	return r.parts.indices.stage(types).Tokens
}

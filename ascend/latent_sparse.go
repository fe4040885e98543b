//go:build linux && cgo

package ascend

import (
	"cmp"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// sparseAttention is the part of a latentBackend that has an indexer.
type sparseAttention struct {
	*latentBackend
	// indexHeads is spec.IndexHeads, or more where the operator needs padding.
	indexHeads int
	// chosen has each token's positions, from the last layer that had an indexer.
	chosen device.Tensor
	// lengths has two rows of stride for each tile: its query ends, and its KV lengths.
	lengths mirror[int32]
	stride  int

	paddedQuery, paddedWeights scratch
	// These take outputs that nothing reads.
	scores, softmaxMax, softmaxSum scratch
}

func newSparseAttention(b *latentBackend, cfg plugin.Config) (_ *sparseAttention, err error) {
	s := &sparseAttention{latentBackend: b, indexHeads: b.spec.IndexHeads, stride: roundUp(cfg.MaxNumSeqs, sliceUnit)}
	if !s.takesIndexHeads() {
		s.indexHeads = cann.MaxIndexHeads
	}
	s.chosen, err = b.dev.newTensor(plugin.Int32, cfg.MaxNumBatchedTokens, b.spec.TopK)
	return s, cmp.Or(err, s.lengths.reserve(b.dev, plugin.Int32, 2*s.stride*ceilDiv(cfg.MaxNumBatchedTokens, b.tileTokens)))
}

// takesIndexHeads tries the indexer with the model's own heads. It reads no memory here.
func (s *sparseAttention) takesIndexHeads() bool {
	ints := func(dims ...int) cann.Tensor { return cann.NewTensor(address(s.to), cann.Int32, dims...) }
	return s.dev.stream.Accepts(func() {
		s.dev.stream.Index(ints(1, s.spec.TopK), view(s.to, 1, s.spec.TopK), view(s.to, 1, s.indexHeads, s.spec.IndexSize),
			view(s.to, 1, s.indexHeads), view(s.to, 1, blockSize, s.spec.IndexSize),
			cann.Sequences{QueryEnds: ints(1), KVLens: ints(1), BlockTable: ints(1, 1)})
	})
}

// stageLengths enqueues a copy of the lengths of the step that was planned last.
func (s *sparseAttention) stageLengths() {
	for tile := range s.step.tiles {
		_, queryEnds, kvLens := s.step.sequences(tile)
		rows := s.lengths.host[2*tile*s.stride:]
		for i := range queryEnds {
			rows[i], rows[s.stride+i] = int32(queryEnds[i]), int32(kvLens[i])
		}
	}
	s.lengths.send(2 * len(s.step.tiles) * s.stride)
}

func (s *sparseAttention) sequences(tile int) cann.Sequences {
	table, _, _ := s.step.sequences(tile)
	row := func(i int) cann.Tensor { return vector(s.lengths.device.Slice(i*s.stride, i*s.stride+table.Rows)) }
	return cann.Sequences{QueryEnds: row(2 * tile), KVLens: row(2*tile + 1), BlockTable: matrix(table)}
}

// choose stores the indexer's keys, and sets s.chosen. A padding head has a weight of zero.
func (s *sparseAttention) choose(in attention.LatentInputs, keys device.Tensor) {
	s.dev.stream.Scatter(matrix(keys), matrix(s.step.slots), matrix(in.IndexK))
	for i, t := range s.step.tiles {
		query := s.padHeads(&s.paddedQuery, in.IndexQ.Slice(t.from, t.to), s.spec.IndexHeads, s.indexHeads)
		weights := s.padHeads(&s.paddedWeights, in.IndexWeights.Slice(t.from, t.to), s.spec.IndexHeads, s.indexHeads)
		scores := s.dev.borrow(&s.scores, query.DType, t.to-t.from, s.spec.TopK)
		s.dev.stream.Index(matrix(s.chosen.Slice(t.from, t.to)), matrix(scores), stacked(query, s.indexHeads),
			matrix(weights.Reshape(s.indexHeads)), stacked(keys, blockSize), s.sequences(i))
	}
}

func (s *sparseAttention) attend(args cann.Latent, tile int) {
	t := s.step.tiles[tile]
	unused := func(room *scratch) cann.Tensor {
		return stacked(s.dev.borrow(room, plugin.Float32, t.to-t.from, s.heads), t.to-t.from)
	}
	s.dev.stream.SparseAttention(args, unused(&s.softmaxMax), unused(&s.softmaxSum), matrix(s.chosen.Slice(t.from, t.to)), s.sequences(tile))
}

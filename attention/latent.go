package attention

import "github.com/belay-engine/belay/plugin/device"

// LatentSpec is the shape of multi-head latent attention. A token leaves in the
// cache only a latent and a rotated key, which all heads share. Each head's key
// is a projection of the latent followed by the rotated key, and its value is
// another projection of the latent.
type LatentSpec struct {
	_ [0]func() // Not comparable, so that it can gain a slice.

	Heads int
	// Rank is the size of the latent, and RoPESize that of the rotated key.
	Rank, RoPESize int
	// KeySize and ValueSize are those of a head's two projections.
	KeySize, ValueSize int
	// Scale multiplies q·k before the softmax.
	Scale float32

	// TopK, unless it is 0, makes the attention sparse: a token attends only to the
	// TopK positions that an indexer scores highest, with ties to the earliest. The
	// indexer has IndexHeads queries of IndexSize, and caches one key of that size.
	// A position's score is the sum over those heads of weight·max(0, query·key).
	TopK, IndexHeads, IndexSize int
}

// LatentInputs holds a layer's inputs, with a row per token and heads side by side.
type LatentInputs struct {
	// Q has KeySize for each head, and QRoPE has RoPESize for each, rotated.
	Q, QRoPE device.Tensor
	// Latent and KRoPE are stored in the cache as they are.
	Latent, KRoPE device.Tensor
	// IndexQ, IndexK and IndexWeights are the indexer's. A sparse layer in which
	// they have no rows attends to the positions that the layer before it chose.
	IndexQ, IndexK, IndexWeights device.Tensor
}

// LatentBackend computes causal latent attention over a paged cache.
type LatentBackend interface {
	Group

	// NewWeights copies a layer's projections. up has Rank columns, and for each
	// head KeySize rows and then ValueSize rows.
	NewWeights(up device.Array) (Weights, error)

	// Forward is as [Backend.Forward]. out has ValueSize for each head.
	Forward(out device.Tensor, in LatentInputs, w Weights, cache Cache, step Metadata)
}

// Package attention defines what a model runner and an attention backend share:
// the state of a step, its common metadata, and for each kind of attention a
// backend interface and a plain reference that says what it must compute.
package attention

import "github.com/belay-engine/belay/plugin/device"

// Spec is the shape of the ordinary attention in a cache group's layers, and the
// bounds on a step.
type Spec struct {
	_ [0]func() // Not comparable, so that it can gain a slice.

	// Heads is a multiple of KVHeads. Query head h reads KV head
	// h / (Heads/KVHeads).
	Heads, KVHeads, HeadSize int
	// Layers is the number of layers in the group.
	Layers int
	// Scale multiplies q·k before the softmax.
	Scale float32
	// BlockSize is the tokens in one of the host's KV blocks.
	BlockSize int
	// MaxNumSeqs, MaxNumBatchedTokens and MaxModelLen bound a step's requests,
	// its tokens and a request's length.
	MaxNumSeqs, MaxNumBatchedTokens, MaxModelLen int

	// Window, unless it is 0, is the most tokens that a token attends to, itself
	// included. Blocks before it may belong to other requests by now. It is set only
	// with the feature [SlidingWindow].
	Window int
	// Sinks says that the layers have sinks, and the backend must be a [SinkBackend].
	// It is set only with the feature [Sinks].
	Sinks bool
}

// FirstVisible returns the first position that a token at a position attends to.
func (s *Spec) FirstVisible(position int) int {
	if s.Window == 0 {
		return 0
	}
	return max(0, position+1-s.Window)
}

// Feature is a part of a spec that a platform must declare before it is given it.
type Feature string

// The features, and the fields that they allow.
const (
	SlidingWindow Feature = "sliding window"   // [Spec.Window]
	Sinks         Feature = "attention sinks"  // [Spec.Sinks]
	Sparse        Feature = "sparse attention" // [LatentSpec.TopK]
)

// Group is what a backend of any kind does for the layers of its cache group.
type Group interface {
	// Layout reports how the backend keeps its cache.
	Layout() Layout

	// NewCache returns one layer's cache, with room for numBlocks of the
	// host's blocks. It lives until the device is closed.
	NewCache(numBlocks int) (Cache, error)

	// Plan derives the backend's own view of a step, once for all layers. The
	// view must stay valid until the next call. common stays valid until the
	// step ends. The previous step has finished, and no graph is being captured, so
	// Plan may enqueue copies of its own.
	Plan(common *CommonMetadata) Metadata
}

// Backend computes causal attention over a paged KV cache.
type Backend interface {
	Group

	// Forward stores k and v in the cache at the step's slots, then writes to
	// each row of out the attention of that row of q over its request's keys,
	// up to its own position. Rows hold their heads side by side. Like a
	// device's operators it only enqueues. The cache is nil under
	// [device.Profiler.Profile], where out may be left undefined.
	Forward(out, q, k, v device.Tensor, cache Cache, step Metadata)
}

// SinkBackend is a [Backend] whose softmax has one more logit for each head, which
// takes its share of the weight and has no value.
type SinkBackend interface {
	Backend

	// NewSinks copies a layer's logits: one row, with a column per head.
	NewSinks(logits device.Array) (Weights, error)

	// ForwardWithSinks takes the place of Forward.
	ForwardWithSinks(out, q, k, v device.Tensor, sinks Weights, cache Cache, step Metadata)
}

// Weights is a backend's own handle on the parameters of one layer.
type Weights any

// Cache is a backend's own handle on the KV memory of one layer.
type Cache any

// Metadata is a backend's own view of a [CommonMetadata].
type Metadata any

// Layout is how a backend keeps its cache.
type Layout struct {
	_ [0]func() // Not comparable, so that it can gain a slice.

	// PageBytes is the size of one of the host's blocks in one layer.
	PageBytes int64
	// KernelBlockSize is the block size that [CommonMetadata.BlockTable] is
	// given in. It divides [Spec.BlockSize]; zero means that size.
	KernelBlockSize int
	// SpareBlocks counts the blocks that NewCache adds beyond the host's pool.
	SpareBlocks int
	// RoundingBytes is the most that NewCache takes beyond its blocks, as the
	// device rounds an allocation up.
	RoundingBytes int64
	// CountsSharedBlocks says that a step may read no more blocks than the pool
	// holds, with a shared block counted once per request.
	CountsSharedBlocks bool
}

// Package attention defines what a model runner and an attention backend share:
// the state of a step, its common metadata, the backend interface, and a plain
// reference that says what every backend must compute.
package attention

import "github.com/belay-engine/belay/plugin/device"

// Spec is the shape of a model's attention, and the bounds on a step.
type Spec struct {
	_ [0]func() // Not comparable, so that it can gain a slice.

	// Heads is a multiple of KVHeads. Query head h reads KV head
	// h / (Heads/KVHeads).
	Heads, KVHeads, HeadSize int
	// Layers is the number of attention layers.
	Layers int
	// Scale multiplies q·k before the softmax.
	Scale float32
	// BlockSize is the tokens in one of the host's KV blocks.
	BlockSize int
	// MaxNumSeqs, MaxNumBatchedTokens and MaxModelLen bound a step's requests,
	// its tokens and a request's length.
	MaxNumSeqs, MaxNumBatchedTokens, MaxModelLen int
}

// Backend computes causal attention over a paged KV cache.
type Backend interface {
	// Layout reports how the backend keeps its cache.
	Layout() Layout

	// NewCache returns one layer's cache, with room for numBlocks of the
	// host's blocks. It lives until the device is closed.
	NewCache(numBlocks int) (Cache, error)

	// Plan derives the backend's own view of a step, once for all layers. The
	// view must stay valid until the next call. common stays valid until the
	// step ends.
	Plan(common *CommonMetadata) Metadata

	// Forward stores k and v in the cache at the step's slots, then writes to
	// each row of out the attention of that row of q over its request's keys,
	// up to its own position. Rows hold their heads side by side. Like a
	// device's operators it only enqueues. The cache is nil under
	// [device.Profiler.Profile], where out may be left undefined.
	Forward(out, q, k, v device.Tensor, cache Cache, step Metadata)
}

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

package plugin

// CacheKind says what a group of layers keeps of a request, and so how its blocks
// are given. Any kind but one group of [FullAttention] needs [CacheGroups].
type CacheKind string

const (
	// FullAttention layers read every block of a request. A step's blocks are
	// appended to those that the request has.
	FullAttention CacheKind = "full_attention"

	// SlidingWindow layers read only the last [CacheGroup.Window] positions. Blocks
	// are appended as for FullAttention, and one that lies wholly before the window
	// of a step's first token may be [NoBlock]. The host takes such blocks back
	// without notice, so their contents mean nothing.
	SlidingWindow CacheKind = "sliding_window"

	// RecurrentState layers keep one state that sums up all earlier tokens, and a
	// block holds one state. Every step lists a request's blocks afresh. The first
	// has the state before the step, and is [NoBlock] at position 0. The second gets
	// the state after the last token that is not a draft, and may be the same as the
	// first. Each draft has one more, for the state after it. No other request of
	// the step reads or writes a block that is written.
	RecurrentState CacheKind = "state"
)

// NoBlock stands in a list of block ids for one that is not needed.
const NoBlock = -1

// CacheGroup is a set of layers that share one block table. Each group has its own
// pool of block ids.
type CacheGroup struct {
	_ extensible

	Kind CacheKind
	// Layers is the number of layers in the group.
	Layers int
	// BlockSize is the tokens in a block, and is [Config.BlockSize] in every group.
	// A state is worth sharing only at a multiple of it.
	BlockSize int
	// KernelBlockSize divides BlockSize, and is the block size that the
	// attention kernels see. Zero means BlockSize.
	KernelBlockSize int
	// PageBytes is the size of one block in one layer.
	PageBytes int64
	// Window is the most tokens that a token of a [SlidingWindow] group attends to,
	// itself included.
	Window int
}

// PeakBlocks returns the most blocks that one request must hold at once, if it has
// up to length tokens and a step computes up to chunk of them.
func (g CacheGroup) PeakBlocks(length, chunk int) int {
	blocks := func(tokens int) int { return (tokens + g.BlockSize - 1) / g.BlockSize }
	switch g.Kind {
	case SlidingWindow:
		// The window may begin at the last slot of a block.
		return min(blocks(length), blocks(g.BlockSize-1+g.Window-1+chunk))
	case RecurrentState:
		return 2 // A shared state is read, and another written.
	default:
		return blocks(length)
	}
}

// CacheConfig sizes the KV pool and the persistent batch.
type CacheConfig struct {
	// NumBlocks is the size of the pool: block ids run from 0 to NumBlocks-1.
	NumBlocks int
	// GroupBlocks holds the size of each group's pool, in place of NumBlocks. It is
	// empty if there is only one group.
	GroupBlocks []int
	// MaxNumSeqs, MaxModelLen and MaxNumBatchedTokens are as in [Config], or
	// lower: the host shortens the context to fit the pool if the user chose none.
	MaxNumSeqs, MaxModelLen, MaxNumBatchedTokens int
	// BlockSizes holds each group's block size.
	BlockSizes []int
	// KernelBlockSizes holds each group's kernel block size. It is empty under
	// a revision that does not carry it; the worker then uses its own.
	KernelBlockSizes []int
}

// Limits are further bounds on a step, which the scheduler keeps to.
type Limits struct {
	_ extensible

	// MaxBlocksPerStep bounds the sum, over a step's requests, of the blocks
	// that each one reads: a shared block counts once per request. Zero means
	// no bound.
	MaxBlocksPerStep int
	// GroupMaxBlocks holds that bound for each group, in place of MaxBlocksPerStep.
	// It is empty if there is only one group.
	GroupMaxBlocks []int
}

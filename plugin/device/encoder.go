package device

// Encoder is a [Device] with the further operators of text encoders and vision towers.
// The rules of [Operators] apply to them. They are never captured in a graph.
type Encoder interface {
	// GELU sets out to x·Φ(x), where Φ is the normal distribution function or, if
	// approximate, (1 + tanh(sqrt(2/π)·(x + 0.044715·x³))) / 2.
	GELU(out, x Tensor, approximate bool)

	// NewBidirectional prepares for attention of one shape. Layers share the result.
	NewBidirectional(spec BidirectionalSpec) (Bidirectional, error)

	// AttendBidirectional cuts the rows into sequences, and writes to each row of out
	// the attention of that row of q over all the keys of its sequence. There is no
	// cache. Rows hold their heads side by side. ends holds the row after each
	// sequence's last; it rises to q.Rows, and is valid only during the call.
	AttendBidirectional(out, q, k, v Tensor, a Bidirectional, ends []int32)
}

// Bidirectional is a device's own handle on what attention of one shape needs.
type Bidirectional any

// BidirectionalSpec is the shape of attention without a mask or a cache.
type BidirectionalSpec struct {
	// Queries, keys and values each have Heads heads of HeadSize, which is padded as
	// the platform asks.
	Heads, HeadSize int
	// Scale multiplies q·k before the softmax.
	Scale float32
	// MaxTokens bounds the rows of a call.
	MaxTokens int
}

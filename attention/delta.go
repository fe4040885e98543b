package attention

import "github.com/belay-engine/belay/plugin/device"

// DeltaSpec is the shape of a gated delta rule, a linear attention that keeps a
// state of fixed size instead of keys and values. [DeltaReference] defines it.
type DeltaSpec struct {
	_ [0]func() // Not comparable, so that it can gain a slice.

	// ValueHeads is a multiple of KeyHeads. Value head h reads the query and the key
	// of head h / (ValueHeads/KeyHeads).
	KeyHeads, ValueHeads int
	KeySize, ValueSize   int
	// ConvWidth counts the tokens that the convolution reads, and is at least 2.
	ConvWidth int
}

// Channels returns the width of the queries, keys and values together.
func (s DeltaSpec) Channels() int { return 2*s.KeyHeads*s.KeySize + s.ValueHeads*s.ValueSize }

// DeltaWeights holds a layer's parameters.
type DeltaWeights struct {
	// Conv has a row per channel and ConvWidth columns, the last for the current token.
	Conv device.Array
	// ALog and DTBias have one row, and a column per value head. Keep them in float32.
	ALog, DTBias device.Array
}

// DeltaInputs holds a layer's inputs, with a row per token.
type DeltaInputs struct {
	// QKV has all queries, then all keys, then all values, before the convolution.
	QKV device.Tensor
	// A and B have a column per value head. A sets how fast the state decays, and B
	// how strongly the token is written to it.
	A, B device.Tensor
}

// DeltaBackend computes a gated delta rule. A block of its cache holds one request's
// state, with the convolution's last inputs.
type DeltaBackend interface {
	Group

	// NewWeights copies a layer's parameters.
	NewWeights(w DeltaWeights) (Weights, error)

	// Forward runs each request's tokens from its block in
	// [CommonMetadata.InitialStates], and stores the state after each token that has
	// a slot. out has ValueSize for each value head. In all else it is as
	// [Backend.Forward].
	Forward(out device.Tensor, in DeltaInputs, w Weights, cache Cache, step Metadata)
}

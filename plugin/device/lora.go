package device

// LoRA is a [Device] that adds low-rank updates to linear layers, a different one for
// each token. Adapters sit in slots, which every layer has the same number of.
type LoRA interface {
	// NewLowRank makes the slots of one linear layer, all of them empty. Every layer
	// of a model has the same Slots, Rank and MaxTokens.
	NewLowRank(spec LowRankSpec) (LowRank, error)

	// SetLowRank replaces what a slot holds, with an entry for each of the spec's
	// Outputs. It comes between steps, when the device is idle.
	SetLowRank(w LowRank, slot int, parts []LowRankPart) error

	// ChooseSlots gives the slot of each token of the next step, or [NoSlot]. It comes
	// before the step's operators, and outside any graph. slots is valid only during
	// the call.
	ChooseSlots(slots []int32)

	// AddLowRank adds Scale·(x·Aᵀ)·Bᵀ to each row of out, in place, with the parts in
	// that row's slot. out is as [Operators.Linear] left it. It only enqueues, and a
	// captured graph must follow later calls of SetLowRank and ChooseSlots.
	AddLowRank(out []Tensor, x Tensor, w LowRank)
}

// NoSlot is the slot of a token that has no adapter.
const NoSlot = -1

// LowRank is a device's own handle on the slots of a linear layer.
type LowRank any

// LowRankSpec describes the slots of a linear layer.
type LowRankSpec struct {
	// Slots counts the adapters that a step can have, and Rank bounds the rank of each.
	Slots, Rank int
	// Inputs is the width of x, and Outputs holds that of each part's result.
	Inputs  int
	Outputs []int
	// Split is as in [LinearSpec].
	Split bool
	// MaxTokens bounds the rows of a step.
	MaxTokens int
}

// LowRankPart is an adapter's update to one [LinearPart]. The zero value is none.
type LowRankPart struct {
	// A has a row for each of the rank's dimensions, and a column per input. B has a
	// row per output, and a column for each dimension. Their elements are finite.
	A, B  Array
	Scale float32
}

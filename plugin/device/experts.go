package device

// MoE is a [Device] that runs a mixture of experts: a router chooses a few MLPs
// for each token, and their results are added up. The rules of [Allocator] and
// [Operators] apply.
type MoE interface {
	// NewExperts copies a layer's router and experts into whatever type and
	// layout suit the device.
	NewExperts(spec ExpertsSpec) (Experts, error)

	// Experts routes each row of x, and sets that row of out to the weighted sum
	// of down(silu(gate(x))·up(x)) over the chosen experts that the device holds.
	// If it holds none of them, the row is zero. [Clipping] changes the activation.
	Experts(out, x Tensor, e Experts)
}

// Experts is a device's own handle on a mixture of experts.
type Experts any

// ExpertsSpec describes a mixture of experts, or one [Rank]'s share of it. The
// ranks' results add up to the layer's.
type ExpertsSpec struct {
	ExpertsShape
	// Name is the layer's name in the checkpoint.
	Name string
	// MaxTokens bounds the rows of one call.
	MaxTokens int

	// Router has a row for every expert of the layer, held or not, and a column
	// per input. Its product with a token is the logits. They decide between
	// experts, so keep them in float32, and never quantize the router.
	Router Array
	// RouterBias is one row that is added to the logits, if the shape is Biased.
	RouterBias Array
	// CorrectionBias is one row with a column per expert, or has no Data. It is
	// added to the scores to choose the experts, but not to weigh them. Only
	// [Sigmoid] scores have one.
	CorrectionBias Array

	// Expert reads the weights of expert First+i, for i below Count. They are
	// valid until the next call, so that a layer is never in memory whole. It may
	// be called only during NewExperts, and from the same goroutine.
	Expert func(i int) (Expert, error)
}

// ExpertsShape holds the sizes and rules that decide whether a device can run a
// mixture of experts.
type ExpertsShape struct {
	Routing Routing
	// The device holds Count experts, starting at First. That is all of them,
	// unless there is expert parallelism.
	First, Count int
	// HiddenSize is the width of the input and the output. Size is the width
	// between an expert's matmuls, which tensor parallelism divides.
	HiddenSize, Size int
	// Biased says that the router and all matrices of the experts have a bias.
	Biased bool
	// Clipping is the zero value for plain SwiGLU.
	Clipping Clipping
}

// Clipping describes the activation g·sigmoid(Alpha·g)·(u+1). There g is the gate,
// cut off above Limit, and u is up, cut off above Limit and below -Limit.
type Clipping struct{ Alpha, Limit float32 }

// Expert is the weights of one expert. Gate and Up have Size rows and HiddenSize
// columns, and Down the reverse. Each has a Bias if the shape is Biased. Where ranks
// have slices of an expert, that of Down is zeros on all but one.
//
// A [W8A8] device may get Int8 weights, always with dynamic quantization and no Bias. All of a
// layer's Gate and Up matrices are then in the same form, as are all its Down matrices.
// A [WeightOnly] device may get Quantized ones, in the forms that it has agreed to take.
type Expert struct{ Gate, Up, Down LinearPart }

// Routing is the rule that turns a token's router logits into experts and their
// weights. Ties go to the lowest index. Package portable has the definition.
type Routing struct {
	// TopK of the layer's Experts are chosen, by their scores.
	Experts, TopK int
	Scoring       Scoring
	// The experts form Groups equal runs, and only the best TopGroups of those
	// are chosen from. A group's score is the sum of its best two with [Sigmoid],
	// and its best with [Softmax]. Both are 1 for a router without groups.
	Groups, TopGroups int
	// An expert's weight is its score. Normalize divides it by the sum of the
	// chosen experts' scores, and then it is multiplied by Scale.
	Normalize bool
	Scale     float32
}

// Scoring is a function from router logits to scores, as config.json names it.
type Scoring string

// The ways to score. A device is given no other.
const (
	// Softmax is taken over all the experts.
	Softmax Scoring = "softmax"
	// Sigmoid is taken of each logit.
	Sigmoid Scoring = "sigmoid"
)

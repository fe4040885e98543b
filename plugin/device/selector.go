package device

// Selector is a [Device] whose logits are costly to read. It reduces them on
// the device, and the sampler asks for a whole row only if it has to.
type Selector interface {
	// Select waits as Sync does, and answers wants[i] for row i of
	// logits, which it leaves unchanged. The caller may change the results;
	// they are valid until the next call of Select or Read.
	Select(logits Tensor, wants []Want) ([]Selection, error)
}

// Adjuster is a [Selector] that applies a request's penalties, biases and masks itself.
type Adjuster interface {
	Selector
	// Adjusts reports whether a [Want] may have an Adjustment.
	Adjusts() bool
}

// Adjustment changes a copy of a row of logits, in float32, before it is reduced.
type Adjustment struct {
	// Allowed is empty, or has a bit for each token: bit i%32 of word i/32. The logit of
	// a token whose bit is clear becomes -Inf.
	Allowed []uint32
	// Edits come next. No two have the same token.
	Edits []Edit
}

// Edit adds Bias, which may be -Inf, to a token's logit. It then divides a positive logit by
// Repetition, and multiplies any other by it. Last, it subtracts Penalty.
type Edit struct {
	Token                     int32
	Bias, Repetition, Penalty float32
}

// Want says what the sampler needs of one row of logits.
type Want struct {
	Kind WantKind
	// Temperature is positive, and set for [WantLikeliest] only.
	Temperature float32
	// Adjustment may be set for [WantBest] and [WantLikeliest], if the device is an [Adjuster].
	Adjustment *Adjustment
}

// WantKind says which fields of a [Selection] are filled in.
type WantKind int

const (
	// WantNothing leaves the selection undefined.
	WantNothing WantKind = iota
	// WantBest puts the argmax in Tokens, the lowest id among ties. Of LogSum it
	// matters only whether it is finite, so any cheap sum may stand for it.
	WantBest
	// WantLikeliest puts some of the highest logits in Logits and their tokens
	// in Tokens, in any order, and sets LogSum. The device chooses how many. No
	// token that it leaves out has a higher logit than one that it lists.
	WantLikeliest
	// WantRow puts the whole row in Logits.
	WantRow
)

// Selection is a device's answer to a [Want].
type Selection struct {
	Tokens []int32
	Logits []float32
	// LogSum is the logarithm of the sum of exp(logit/temperature) over the
	// row. It is not finite if the row holds NaN or +Inf, before or after its
	// adjustment, or if that bars every token. The other fields then mean nothing.
	LogSum float32
}

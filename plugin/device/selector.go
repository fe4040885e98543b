package device

// Selector is a [Device] whose logits are costly to read. It reduces them on
// the device, and the sampler asks for a whole row only if it has to.
type Selector interface {
	// Select waits as Sync does, and answers wants[i] for row i of
	// logits, which it leaves unchanged. The caller may change the results;
	// they are valid until the next call of Select or Read.
	Select(logits Tensor, wants []Want) ([]Selection, error)
}

// Want says what the sampler needs of one row of logits.
type Want struct {
	Kind WantKind
	// Temperature is positive, and set for [WantLikeliest] only.
	Temperature float32
}

// WantKind says which fields of a [Selection] are filled in.
type WantKind int

const (
	// WantNothing leaves the selection undefined.
	WantNothing WantKind = iota
	// WantBest puts the argmax in Tokens, the lowest id among ties, and sets
	// LogSum for a temperature of 1.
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
	// row. If the row holds NaN or +Inf it is not finite, and the other fields
	// mean nothing.
	LogSum float32
}

package plugin

// PoolingMethod says how a request's hidden states become the one vector that it
// returns in place of tokens.
type PoolingMethod string

// The methods. A model with causal attention takes neither PoolFirst nor PoolMean.
const (
	// Embed leaves the choice to Configure: PoolFirst for an encoder, and otherwise PoolLast.
	Embed PoolingMethod = "embed"
	// PoolFirst returns the first token's hidden state.
	PoolFirst PoolingMethod = "cls"
	// PoolMean returns the mean of all the tokens' hidden states.
	PoolMean PoolingMethod = "mean"
	// PoolLast returns the last token's hidden state.
	PoolLast PoolingMethod = "last"
	// Classify returns the logits of the model's classification head. For a language
	// model they are the last token's logits of [NewRequest.Labels].
	Classify PoolingMethod = "classify"
)

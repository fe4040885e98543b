package openai

// Limits on a request, beside those of package httpapi; docs/api.md lists them.
const (
	maxN       = 128
	maxSamples = 1024 // prompts times n
	// maxInputs bounds the texts to embed, or the documents to score.
	maxInputs = 2048
	// maxEchoBytes bounds the prompts times n, and a query times its documents. The context
	// does not: a tokenizer may drop bytes.
	maxEchoBytes = 64 << 20

	maxStopTokens    = 1024
	maxBadWords      = 1024
	maxLogitBiases   = 1024
	maxAllowedTokens = 16384
	maxSaltBytes     = 1024
	maxTemplateBytes = 1 << 20 // of chat_template_kwargs

	maxAdapterRequestBytes = 1 << 20
	maxPathBytes           = 4096

	// The context length does not bound the work of the tokenizer routes.
	maxTokenizeBytes    = 4 << 20
	maxDetokenizeTokens = 1 << 20
)

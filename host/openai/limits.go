package openai

import "time"

// bodyLimit bounds the body of a route.
type bodyLimit struct {
	bytes int64
	// values bounds its JSON values, of which a chat template keeps each as an object.
	values int
}

// Limits on a request; docs/api.md lists them.
const (
	maxBodyBytes  = 16 << 20
	maxChatValues = 500_000
	maxJSONDepth  = 128

	maxN       = 128
	maxSamples = 1024 // prompts times n
	// maxEchoBytes bounds the prompts times n. The context does not: a tokenizer may drop bytes.
	maxEchoBytes = 64 << 20

	maxStops         = 64
	maxStopBytes     = 256
	maxStopTokens    = 1024
	maxLogitBiases   = 1024
	maxAllowedTokens = 16384
	maxNameBytes     = 256 // of a function's name
	maxSaltBytes     = 1024

	maxItems = 16384 // in any other array or object that the server reads
	maxTools = 1024
	// maxForcedToolBytes bounds the parameters of the tools that a call is forced to.
	// With their white space removed, they must also fit the limit on a schema.
	maxForcedToolBytes = 1 << 20
	maxTemplateBytes   = 1 << 20 // of chat_template_kwargs

	// The context length does not bound the work of the tokenizer routes.
	maxTokenizeBytes    = 4 << 20
	maxDetokenizeTokens = 1 << 20

	// maxResponseBytes bounds the logprobs and token ids that a response lists,
	// apart from those that a stream sends as they are generated.
	maxResponseBytes = 256 << 20

	maxRequestIDBytes = 128
	maxHeaderValues   = 500
	maxHeaderBytes    = 64 << 10
)

// exchangeBytes is the memory of a request with no header and no body: its
// goroutines, and the buffers of its connection and its response.
const exchangeBytes = 32 << 10

// Limits on a connection.
const (
	headerTimeout = 30 * time.Second
	readTimeout   = 2 * time.Minute
	// idleTimeout outlasts the 90 seconds for which proxies reuse a connection.
	idleTimeout = 3 * time.Minute
	// stallTimeout bounds one write, to a client that has stopped reading.
	stallTimeout = 5 * time.Minute
)

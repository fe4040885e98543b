package openai

import "time"

// Limits on a request; docs/api.md lists them. The engine keeps a copy of some
// lists per sample, so theirs are chosen with maxSamples in mind.
const (
	maxBodyBytes = 16 << 20
	maxJSONDepth = 128

	maxN       = 128
	maxSamples = 1024 // prompts times n
	// maxEchoBytes bounds the prompts times n. The context does not: a tokenizer may drop bytes.
	maxEchoBytes = 64 << 20

	maxStops         = 64
	maxStopBytes     = 256
	maxStopTokens    = 1024
	maxLogitBiases   = 1024
	maxAllowedTokens = 16384
	maxNameBytes     = 256 // of a function's name or a cache salt

	maxItems         = 16384 // in any other array or object that the server reads
	maxTools         = 1024
	maxTemplateBytes = 1 << 20 // of chat_template_kwargs

	// The context length does not bound the work of the tokenizer routes.
	maxTokenizeBytes    = 4 << 20
	maxDetokenizeTokens = 1 << 20

	maxRequestIDBytes = 128
	maxHeaderBytes    = 64 << 10
)

// Limits on a connection.
const (
	headerTimeout = 30 * time.Second
	readTimeout   = 2 * time.Minute
	// idleTimeout outlasts the 90 seconds for which proxies reuse a connection.
	idleTimeout = 3 * time.Minute
	// stallTimeout bounds one write, to a client that has stopped reading.
	stallTimeout = 5 * time.Minute
)

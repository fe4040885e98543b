package httpapi

import "time"

// BodyLimit bounds the body of a route.
type BodyLimit struct {
	Bytes int64
	// Values bounds its JSON values, of which a chat template keeps each as an object.
	Values int
}

// Limits on a request to any API; docs/api.md lists them.
const (
	MaxBodyBytes  = 16 << 20
	MaxChatValues = 500_000
	MaxTools      = 1024
	MaxNameBytes  = 256   // of a function's name
	MaxItems      = 16384 // in any other array or object that the server reads

	maxStops       = 64
	maxPhraseBytes = 256 // of a stop string or a bad word

	maxJSONDepth = 128
	// maxResponseBytes bounds the logprobs and token ids that a response lists,
	// apart from those that a stream sends as they are generated.
	maxResponseBytes = 256 << 20

	maxRequestIDBytes = 128
	maxHeaderValues   = 500
	maxHeaderBytes    = 64 << 10

	// minRequestMemory is the least budget that leaves room for ordinary requests.
	minRequestMemory = 1 << 20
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

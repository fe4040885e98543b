package host

import (
	"errors"
	"fmt"

	"github.com/belay-engine/belay/host/internal/hub"
)

var (
	// ErrClosed is the error of requests to an engine that has been closed.
	ErrClosed = errors.New("the engine is closed")
	// ErrEngineFailed marks the errors of an engine whose plugin could not be
	// kept running. It takes no more requests.
	ErrEngineFailed = errors.New("the engine has failed")
	// ErrHubUnavailable marks a failure of [New] because the model hub could
	// not be reached, and the cache does not hold the model.
	ErrHubUnavailable = hub.ErrUnavailable
	// ErrQueueFull marks a call that [Config.MaxWaiting] has no room for now.
	ErrQueueFull = errors.New("too many requests are waiting")
	// ErrContextLength marks a [RequestError] for a prompt that, with the
	// output asked for, exceeds the model's context.
	ErrContextLength = errors.New("context length exceeded")
)

// RequestError reports a request that is wrong in itself: sending it again
// cannot help.
type RequestError struct {
	// Field is the part at fault, by its name in the OpenAI API, such as "top_p".
	Field string
	// Message is a whole sentence that names the cause.
	Message string

	kind error
}

// Error returns the message.
func (e *RequestError) Error() string { return e.Message }

// Unwrap returns [ErrContextLength] if that is the cause.
func (e *RequestError) Unwrap() error { return e.kind }

func badRequest(field, format string, args ...any) error {
	return &RequestError{Field: field, Message: fmt.Sprintf(format, args...)}
}

// tooLong words its error so that LiteLLM and LangChain, which match on the
// text, both recognise it.
func tooLong(field string, contextLen int, format string, args ...any) error {
	return &RequestError{Field: field, kind: ErrContextLength, Message: fmt.Sprintf(
		"prompt is too long: This model's maximum context length is %d tokens, but %s", contextLen, fmt.Sprintf(format, args...))}
}

package openai

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// statusClientLeft is nginx's status for a request whose client went away.
const statusClientLeft = 499

// apiError is a failure as the client is told of it.
type apiError struct {
	status         int
	param, message string
}

func (e *apiError) Error() string { return e.message }

func newError(status int, param, format string, args ...any) *apiError {
	return &apiError{status: status, param: param, message: fmt.Sprintf(format, args...)}
}

func toAPIError(err error) *apiError {
	if known, ok := errors.AsType[*apiError](err); ok {
		return known
	}
	e := &apiError{status: http.StatusInternalServerError, message: err.Error()}
	request, wrong := errors.AsType[*host.RequestError](err)
	switch {
	case wrong:
		e.status, e.param = http.StatusBadRequest, request.Field
	case errors.Is(err, budget.ErrTooLarge):
		e.status = http.StatusBadRequest
	case errors.Is(err, host.ErrQueueFull), errors.Is(err, budget.ErrFull):
		e.status = http.StatusTooManyRequests
	case errors.Is(err, host.ErrEngineFailed), errors.Is(err, host.ErrClosed):
		e.status = http.StatusServiceUnavailable
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		e.status = statusClientLeft
	}
	return e
}

// spellings maps the engine's name of a field to the one that the client used.
type spellings map[string]string

// translate returns an engine's error in the client's words.
func (s spellings) translate(err error) error {
	e := toAPIError(err)
	if used, ok := s[e.param]; ok {
		// A flag's name, such as --max-logprobs, is not the field's.
		word := regexp.MustCompile(`(^|\s)` + regexp.QuoteMeta(e.param) + `\b`)
		e.message, e.param = word.ReplaceAllString(e.message, "${1}"+used), used
	}
	return e
}

// body returns the error in vLLM's form, whose code is the status.
func (e *apiError) body() any {
	kind := "BadRequestError"
	switch e.status {
	case http.StatusUnauthorized:
		kind = "AuthenticationError"
	case http.StatusForbidden:
		kind = "PermissionDeniedError"
	case http.StatusNotFound:
		kind = "NotFoundError"
	case http.StatusTooManyRequests:
		kind = "RateLimitError"
	case http.StatusInternalServerError:
		kind = "InternalServerError"
	case http.StatusServiceUnavailable:
		kind = "ServiceUnavailableError"
	}
	return map[string]any{"error": map[string]any{"message": e.message, "type": kind, "param": orNull(e.param), "code": e.status}}
}

// excerpt cuts a client's text to a length that a message or a log can quote.
func excerpt(text string) string {
	const most = 80
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "..."
}

func orNull(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

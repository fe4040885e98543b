package httpapi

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

// ConstraintField is the engine's name for a constraint in its errors.
const ConstraintField = "structured_outputs"

// statusClientLeft is nginx's status for a request whose client went away.
const statusClientLeft = 499

// Error is a failure as the client is told of it.
type Error struct {
	Status int
	// Param is the field at fault, if there is one.
	Param, Message string
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an error with an HTTP status.
func Errorf(status int, param, format string, args ...any) *Error {
	return &Error{Status: status, Param: param, Message: fmt.Sprintf(format, args...)}
}

// AsError returns any error as the client is told of it.
func AsError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	e := &Error{Status: http.StatusInternalServerError, Message: err.Error()}
	request, wrong := errors.AsType[*host.RequestError](err)
	switch {
	case wrong && errors.Is(err, host.ErrNoAdapter):
		e.Status, e.Param = http.StatusNotFound, request.Field
	case wrong:
		e.Status, e.Param = http.StatusBadRequest, request.Field
	case errors.Is(err, host.ErrNoProfiler), errors.Is(err, host.ErrNoSleepMode):
		e.Status = http.StatusNotFound
	case errors.Is(err, budget.ErrTooLarge):
		e.Status = http.StatusBadRequest
	case errors.Is(err, host.ErrQueueFull), errors.Is(err, budget.ErrFull):
		e.Status = http.StatusTooManyRequests
	case errors.Is(err, host.ErrEngineFailed), errors.Is(err, host.ErrClosed), errors.Is(err, host.ErrSleeping):
		e.Status = http.StatusServiceUnavailable
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		e.Status = statusClientLeft
	}
	return e
}

// Spellings maps the engine's name of a field to the one that the client used.
type Spellings map[string]string

// translate returns an engine's error in the client's words.
func (s Spellings) translate(err error) error {
	e := AsError(err)
	if used, ok := s[e.Param]; ok {
		// A flag's name, such as --max-logprobs, is not the field's.
		word := regexp.MustCompile(`(^|\s)` + regexp.QuoteMeta(e.Param) + `\b`)
		e.Message, e.Param = word.ReplaceAllString(e.Message, "${1}"+used), used
	}
	return e
}

// Excerpt cuts a client's text to a length that a message or a log can quote.
func Excerpt(text string) string {
	const most = 80
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "..."
}

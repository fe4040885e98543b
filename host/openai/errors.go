package openai

import (
	"net/http"

	"github.com/belay-engine/belay/host/internal/httpapi"
)

// errorBody returns an error in vLLM's form, whose code is the status.
func errorBody(e *httpapi.Error) any {
	kind := "BadRequestError"
	switch e.Status {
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
	return map[string]any{"error": map[string]any{"message": e.Message, "type": kind, "param": orNull(e.Param), "code": e.Status}}
}

func orNull(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

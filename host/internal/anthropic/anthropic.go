// Package anthropic serves Anthropic's Messages API: a decoder, an encoder and an
// error shape round package turn.
package anthropic

import (
	"net/http"
	"strings"

	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/turn"
)

// SharedFields reads the fields that all of the server's APIs have: the sampling
// parameters and vLLM's additions. It returns the names that the client used.
type SharedFields func(body httpapi.Object, r *turn.Request) httpapi.Spellings

type api struct {
	*httpapi.Service
	shared SharedFields
}

// Mount adds /v1/messages and /v1/messages/count_tokens to mux.
func Mount(mux *http.ServeMux, service *httpapi.Service, shared SharedFields) {
	a, post := &api{service, shared}, []string{http.MethodPost}
	service.Mount(mux, httpapi.API{ErrorBody: errorBody, KeyHeader: "X-Api-Key"}, []httpapi.Route{
		{Pattern: "/v1/messages", Methods: post, Serve: a.createMessage},
		{Pattern: "/v1/messages/count_tokens", Methods: post, Serve: a.countTokens},
		{Pattern: "/v1/messages/", Serve: notFound},
	})
}

func (a *api) read(x *httpapi.Exchange, generates bool) (*request, error) {
	r := &request{generates: generates}
	return r, x.ReadRequest(httpapi.BodyLimit{Bytes: httpapi.MaxBodyBytes, Values: httpapi.MaxChatValues}, func(body httpapi.Object) {
		r.spellings = a.shared(body, &r.turn)
		r.decode(body)
		r.turn.Messages = a.Model.Arrange(r.turn.Messages)
	})
}

func (a *api) createMessage(x *httpapi.Exchange) error {
	r, err := a.read(x, true)
	if err != nil {
		return err
	}
	f := &encoder{id: "msg_" + x.ID, model: x.Model, maxTokens: r.turn.Params.MaxTokens, omitThinking: r.omitThinking}
	reply, err := x.Converse(httpapi.Delivery{Keep: !r.stream || r.omitThinking, Spellings: r.spellings}, &r.turn)
	if err != nil {
		return err
	}
	defer reply.Close()
	if r.stream {
		return f.sendSteps(x, reply)
	}
	answers, err := reply.Answers()
	if err != nil {
		return err
	}
	return x.Respond(http.StatusOK, f.whole(&answers[0]))
}

func (a *api) countTokens(x *httpapi.Exchange) error {
	r, err := a.read(x, false)
	if err != nil {
		return err
	}
	chat, err := a.Model.Chat(x.Request.Context(), r.turn.Shown())
	if err != nil {
		return err
	}
	tokens, err := a.Engine.TokenizeContext(x.Request.Context(), chat)
	if err != nil {
		return err
	}
	return x.Respond(http.StatusOK, object{"input_tokens": len(tokens), "context_management": object{"original_input_tokens": len(tokens)}})
}

func notFound(x *httpapi.Exchange) error {
	return httpapi.Errorf(http.StatusNotFound, "", "there is no route %s; Belay has /v1/messages and /v1/messages/count_tokens", httpapi.Excerpt(x.Request.URL.Path))
}

func errorBody(e *httpapi.Error) any {
	kind := "invalid_request_error"
	switch e.Status {
	case http.StatusUnauthorized:
		kind = "authentication_error"
	case http.StatusForbidden:
		kind = "permission_error"
	case http.StatusNotFound:
		kind = "not_found_error"
	case http.StatusRequestEntityTooLarge:
		kind = "request_too_large"
	case http.StatusTooManyRequests:
		kind = "rate_limit_error"
	case http.StatusInternalServerError:
		kind = "api_error"
	case http.StatusServiceUnavailable:
		kind = "overloaded_error"
	}
	message := e.Message
	if !strings.Contains(message, e.Param) {
		message += " (" + e.Param + ")" // This shape has no place for the field.
	}
	failure := object{"type": kind, "message": message}
	if e.Param == "thread" {
		// On this code, the tool runner of Anthropic's SDK goes on without a thread.
		failure["details"] = object{"error_code": "thread_unsupported_request"}
	}
	return object{"type": "error", "error": failure}
}

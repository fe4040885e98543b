package httpapi

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/turn"
)

const (
	idHeader = "X-Request-Id"
	jsonType = "application/json"
)

// Exchange is one request and its response, be that a JSON value or a stream of
// server-sent events.
type Exchange struct {
	Request *http.Request
	// ID names the request in the log. The client may choose it, so it is no secret.
	ID    string
	Began time.Time
	// Model is the name for the response, once the body is read. If the request chose a
	// LoRA adapter, it is that of adapter.
	Model, adapter string
	// Usage counts the request's tokens so far, and each prompt once.
	Usage turn.Usage
	// Account is the request's share of the budget, of which its body holds bodyBytes.
	Account   *budget.Account
	bodyBytes int64

	w         http.ResponseWriter
	service   *Service
	api       API
	committed bool
	// lastEvents is set once the response is a stream.
	lastEvents func(*Error) []Event
	unsent     bytes.Buffer
}

// Event is a server-sent event.
type Event struct {
	// Name is the event's type, or "" to send none.
	Name string
	// Data is sent as JSON, unless it is a [Literal].
	Data any
}

// Literal is an event's data that is sent as it stands, such as "[DONE]".
type Literal string

func newExchange(w http.ResponseWriter, r *http.Request, api API) *Exchange {
	id := r.Header.Get(idHeader)
	if id == "" || !validID(id) {
		id = strings.ToLower(rand.Text())
	}
	w.Header().Set(idHeader, id)
	return &Exchange{w: w, api: api, Request: r, ID: id, Began: time.Now(), Account: budget.FromContext(r.Context())}
}

func validID(id string) bool {
	return len(id) <= maxRequestIDBytes && !strings.ContainsFunc(id, func(c rune) bool { return c < ' ' || c > '~' })
}

// adoptID takes the id that a body gives, unless a header has given one.
func (x *Exchange) adoptID(v Value) {
	if v.Is(validID(v.Text()), fmt.Sprintf("printable ASCII of at most %d bytes", maxRequestIDBytes)) && v.Str != "" && x.ID != x.Request.Header.Get(idHeader) {
		x.ID = strings.Clone(v.Str)
		x.w.Header().Set(idHeader, x.ID)
	}
}

// Respond sends value as the whole response.
func (x *Exchange) Respond(status int, value any) error {
	if err := x.encode(status, value); err != nil {
		return err
	}
	if !x.committed {
		x.w.Header().Set("Content-Length", strconv.Itoa(x.unsent.Len()))
	}
	x.commit(status, jsonType)
	return x.flush()
}

// Header returns the response's header, which may be changed until the response starts.
func (x *Exchange) Header() http.Header { return x.w.Header() }

// RespondText sends a 200 whose body is text as it stands.
func (x *Exchange) RespondText(contentType, text string) error {
	x.unsent.WriteString(text)
	x.w.Header().Set("Content-Length", strconv.Itoa(len(text)))
	x.commit(http.StatusOK, contentType)
	return x.flush()
}

// RespondEmpty sends a response without a body.
func (x *Exchange) RespondEmpty(status int) {
	x.w.WriteHeader(status)
	x.committed = true
}

// StartStream sends the header of a stream. If the route then returns an error, the
// stream ends with the events that onError makes of it.
func (x *Exchange) StartStream(onError func(*Error) []Event) error {
	x.w.Header().Set("Cache-Control", "no-cache")
	x.w.Header().Set("X-Accel-Buffering", "no") // nginx would hold the events back.
	x.commit(http.StatusOK, "text/event-stream; charset=utf-8")
	x.lastEvents = onError
	return x.flush()
}

// Send sends events in one write.
func (x *Exchange) Send(events ...Event) error {
	for _, event := range events {
		if event.Name != "" {
			x.unsent.WriteString("event: " + event.Name + "\n")
		}
		x.unsent.WriteString("data: ")
		if text, ok := event.Data.(Literal); ok {
			x.unsent.WriteString(string(text) + "\n")
		} else if err := x.encode(http.StatusOK, event.Data); err != nil {
			return err
		}
		x.unsent.WriteByte('\n')
	}
	return x.flush()
}

// fail tells the client of an error, if it can still be told.
func (x *Exchange) fail(e *Error) {
	x.unsent.Reset()
	switch {
	case x.lastEvents != nil:
		_ = x.Send(x.lastEvents(e)...)
	case !x.committed:
		if e.Status == http.StatusTooManyRequests {
			x.w.Header().Set("Retry-After", "1")
		}
		_ = x.Respond(e.Status, x.api.ErrorBody(e))
	}
}

// commit sends the header, unless it has gone.
func (x *Exchange) commit(status int, contentType string) {
	if x.committed {
		return
	}
	x.w.Header().Set("Content-Type", contentType)
	x.w.WriteHeader(status)
	x.committed = true
}

// flush writes what is unsent. The deadline lasts for this write alone, so that
// it ends a stalled client and never a slow stream. A ResponseWriter need
// support neither deadlines nor flushing.
func (x *Exchange) flush() error {
	control := http.NewResponseController(x.w)
	_ = control.SetWriteDeadline(time.Now().Add(stallTimeout))
	_, err := x.unsent.WriteTo(x.w)
	if err == nil {
		err = control.Flush()
	}
	_ = control.SetWriteDeadline(time.Time{})
	if err != nil && !errors.Is(err, http.ErrNotSupported) {
		return Errorf(statusClientLeft, "", "cannot write the response: %v", err)
	}
	return nil
}

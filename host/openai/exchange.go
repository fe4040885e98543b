package openai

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
)

const (
	idHeader = "X-Request-Id"
	jsonType = "application/json"
)

// exchange is one request and its response, be that a JSON value or a stream of
// server-sent events.
type exchange struct {
	w     http.ResponseWriter
	r     *http.Request
	id    string
	began time.Time
	usage usage // so far
	// account is the request's share of the budget, of which its body holds bodyBytes.
	account   *budget.Account
	bodyBytes int64

	committed, streaming bool
	unsent               bytes.Buffer
}

func newExchange(w http.ResponseWriter, r *http.Request) *exchange {
	id := r.Header.Get(idHeader)
	if id == "" || !validID(id) {
		id = randomID()
	}
	w.Header().Set(idHeader, id)
	return &exchange{w: w, r: r, id: id, began: time.Now(), account: budget.FromContext(r.Context())}
}

func randomID() string { return strings.ToLower(rand.Text()) }

func validID(id string) bool {
	return len(id) <= maxRequestIDBytes && !strings.ContainsFunc(id, func(c rune) bool { return c < ' ' || c > '~' })
}

// adoptID takes the id that a body gives, unless a header has given one.
func (x *exchange) adoptID(v value) {
	if v.is(validID(v.text()), fmt.Sprintf("printable ASCII of at most %d bytes", maxRequestIDBytes)) && v.Str != "" && x.id != x.r.Header.Get(idHeader) {
		x.id = strings.Clone(v.Str)
		x.w.Header().Set(idHeader, x.id)
	}
}

// respond sends value as the whole response.
func (x *exchange) respond(status int, value any) error {
	if err := x.encode(status, value); err != nil {
		return err
	}
	if !x.committed {
		x.w.Header().Set("Content-Length", strconv.Itoa(x.unsent.Len()))
	}
	x.commit(status, jsonType)
	return x.flush()
}

// startStream sends the header of a stream.
func (x *exchange) startStream() error {
	x.w.Header().Set("Cache-Control", "no-cache")
	x.w.Header().Set("X-Accel-Buffering", "no") // nginx would hold the events back.
	x.commit(http.StatusOK, "text/event-stream; charset=utf-8")
	x.streaming = true
	return x.flush()
}

// send sends events in one write.
func (x *exchange) send(events ...any) error {
	for _, event := range events {
		x.unsent.WriteString("data: ")
		if err := x.encode(http.StatusOK, event); err != nil {
			return err
		}
		x.unsent.WriteByte('\n')
	}
	return x.flush()
}

func (x *exchange) endStream() error {
	x.unsent.WriteString("data: [DONE]\n\n")
	return x.flush()
}

// fail tells the client of an error, if it can still be told.
func (x *exchange) fail(e *apiError) {
	x.unsent.Reset()
	switch {
	case x.streaming:
		_, _ = x.send(e.body()), x.endStream()
	case !x.committed:
		if e.status == http.StatusTooManyRequests {
			x.w.Header().Set("Retry-After", "1")
		}
		_ = x.respond(e.status, e.body())
	}
}

// commit sends the header, unless it has gone.
func (x *exchange) commit(status int, contentType string) {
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
func (x *exchange) flush() error {
	control := http.NewResponseController(x.w)
	_ = control.SetWriteDeadline(time.Now().Add(stallTimeout))
	_, err := x.unsent.WriteTo(x.w)
	if err == nil {
		err = control.Flush()
	}
	_ = control.SetWriteDeadline(time.Time{})
	if err != nil && !errors.Is(err, http.ErrNotSupported) {
		return newError(statusClientLeft, "", "cannot write the response: %v", err)
	}
	return nil
}

package openai

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"
)

// exchange is one request and its response, be that a JSON value or a stream of
// server-sent events.
type exchange struct {
	w     http.ResponseWriter
	r     *http.Request
	id    string
	began time.Time
	usage usage // so far

	committed, streaming bool
	unsent               bytes.Buffer
}

func newExchange(w http.ResponseWriter, r *http.Request) *exchange {
	id := r.Header.Get("X-Request-Id")
	if id == "" || len(id) > maxRequestIDBytes || strings.ContainsFunc(id, func(c rune) bool { return c < ' ' || c > '~' }) {
		id = randomID()
	}
	w.Header().Set("X-Request-Id", id)
	return &exchange{w: w, r: r, id: id, began: time.Now()}
}

func randomID() string { return strings.ToLower(rand.Text()) }

func (x *exchange) readBody(limit int64) ([]byte, error) {
	tooLarge := func() error {
		return newError(http.StatusRequestEntityTooLarge, "", "the request's body is larger than %d MiB, the limit of this route", limit>>20)
	}
	if x.r.ContentLength > limit {
		return nil, tooLarge()
	}
	data, err := io.ReadAll(http.MaxBytesReader(x.w, x.r.Body, limit))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return nil, tooLarge()
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, newError(http.StatusRequestTimeout, "", "the request's body did not arrive in time")
	}
	if err != nil {
		return nil, newError(http.StatusBadRequest, "", "cannot read the request's body: %v", err)
	}
	return data, nil
}

// respond sends value as the whole response.
func (x *exchange) respond(status int, value any) error {
	if err := x.encode(value); err != nil {
		return err
	}
	x.w.Header().Set("Content-Length", strconv.Itoa(x.unsent.Len()))
	x.commit(status, "application/json")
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
		if err := x.encode(event); err != nil {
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

func (x *exchange) commit(status int, contentType string) {
	x.w.Header().Set("Content-Type", contentType)
	x.w.WriteHeader(status)
	x.committed = true
}

// encode appends value and a newline to what is unsent.
func (x *exchange) encode(value any) error {
	encoder := json.NewEncoder(&x.unsent)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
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

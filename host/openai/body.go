package openai

import (
	"errors"
	"io"
	"net/http"
	"os"
	"strings"

	"github.com/belay-engine/belay/host/internal/budget"
)

// bodyCopies is how many times over a body counts against the budget: once as it
// came, and twice for the strings and token ids that are decoded from it.
const bodyCopies = 3

// readRequest reads a request's JSON body and, if it is for this model, passes it
// to decode. That runs in a turn, and reports faults through the body's values.
func (a *api) readRequest(x *exchange, limit bodyLimit, decode func(body object)) error {
	text, err := x.readBody(limit.bytes)
	if err != nil {
		return err
	}
	turn, err := x.account.Turn(x.r.Context(), budget.TextCost(len(text)))
	if err != nil {
		return err
	}
	defer turn.End()
	body, err := parseBody(text, limit.values)
	if err != nil {
		return err
	}
	if err := a.checkModel(body.get("model").text()); err != nil {
		return err
	}
	x.adoptID(body.get("request_id"))
	decode(body)
	return body.err()
}

func (x *exchange) readBody(limit int64) (string, error) {
	if x.r.ContentLength > limit {
		return "", bodyError(&http.MaxBytesError{Limit: limit})
	}
	source := http.MaxBytesReader(x.w, x.r.Body, limit)
	body := &bodyBuffer{exchange: x}
	_, err := io.CopyBuffer(body, source, make([]byte, 4<<10))
	if errors.Is(err, budget.ErrFull) || errors.Is(err, budget.ErrTooLarge) {
		body.text.Reset()
		x.releaseBody()
		// Most clients read no answer until they have sent the whole request.
		_, _ = io.Copy(io.Discard, source)
	}
	if err != nil {
		return "", bodyError(err)
	}
	return body.text.String(), nil
}

// bodyBuffer counts a body against the budget as it arrives, so that a length that
// is only announced holds nothing.
type bodyBuffer struct {
	*exchange
	text strings.Builder
}

func (b *bodyBuffer) Write(p []byte) (int, error) {
	n := bodyCopies * int64(len(p))
	if err := b.account.Hold(n, "its body"); err != nil {
		return 0, err
	}
	b.bodyBytes += n
	b.text.Grow(len(p)) // This doubles the capacity, where Write would add a quarter.
	return b.text.Write(p)
}

// releaseBody stops counting the body. Nothing may still refer to any part of it.
func (x *exchange) releaseBody() {
	x.account.Release(x.bodyBytes)
	x.bodyBytes = 0
}

func bodyError(err error) error {
	tooLong, over := errors.AsType[*http.MaxBytesError](err)
	switch {
	case over:
		return newError(http.StatusRequestEntityTooLarge, "", "the request's body is larger than %d MiB, the limit of this route", tooLong.Limit>>20)
	case errors.Is(err, budget.ErrTooLarge):
		return newError(http.StatusRequestEntityTooLarge, "", "%v", err)
	case errors.Is(err, budget.ErrFull):
		return err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return newError(http.StatusRequestTimeout, "", "the request's body did not arrive in time")
	}
	return newError(http.StatusBadRequest, "", "cannot read the request's body: %v", err)
}

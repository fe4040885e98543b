package httpapi

import (
	"errors"
	"io"
	"net/http"
	"os"
	"runtime"
	"strings"

	"github.com/belay-engine/belay/host/internal/budget"
)

const (
	// bodyCopies is how many times over a body counts against the budget: once as it
	// came, and twice for the strings and token ids that are decoded from it.
	bodyCopies = 3
	// A body is read in chunks that double between these sizes. One growing buffer would
	// have to be copied outside a turn, and would leave large holes in the heap.
	minChunkBytes, maxChunkBytes = 1 << 10, 32 << 10
)

// ReadRequest reads a request's JSON body and, if it is for this model or one of its
// adapters, passes it to decode. That runs in a turn, and reports faults through the
// body's values.
func (x *Exchange) ReadRequest(limit BodyLimit, decode func(body Object)) error {
	chunks, size, err := x.readBody(limit.Bytes)
	if err != nil {
		return err
	}
	turn, err := x.Account.Turn(x.Request.Context(), budget.TextCost(size))
	if err != nil {
		return err
	}
	defer turn.End()
	var text strings.Builder
	text.Grow(size)
	for _, chunk := range chunks {
		text.Write(chunk)
	}
	body, err := ParseBody(text.String(), limit.Values)
	if err != nil {
		return err
	}
	if err := x.chooseModel(body.Get("model").Text()); err != nil {
		return err
	}
	x.adoptID(body.Get("request_id"))
	decode(body)
	return body.Err()
}

// readBody returns the body in chunks. It counts them as they arrive, so that a
// length that is only announced holds little.
func (x *Exchange) readBody(limit int64) (chunks [][]byte, size int, err error) {
	if x.Request.ContentLength > limit {
		return nil, 0, bodyError(&http.MaxBytesError{Limit: limit})
	}
	source := yieldingReader{http.MaxBytesReader(x.w, x.Request.Body, limit)}
	for err == nil {
		room := min(max(size, minChunkBytes), maxChunkBytes)
		if err := x.Account.Hold(bodyCopies*int64(room), "its body"); err != nil {
			clear(chunks)
			x.releaseBody()
			// Most clients read no answer until they have sent the whole request.
			_, _ = io.Copy(io.Discard, source)
			return nil, 0, bodyError(err)
		}
		x.bodyBytes += bodyCopies * int64(room)
		chunk := make([]byte, 0, room)
		for len(chunk) < room && err == nil {
			var n int
			n, err = source.Read(chunk[len(chunk):room])
			chunk = chunk[:len(chunk)+n]
		}
		chunks, size = append(chunks, chunk), size+len(chunk)
	}
	if !errors.Is(err, io.EOF) {
		return nil, 0, bodyError(err)
	}
	return chunks, size, nil
}

// yieldingReader lets other goroutines run before each read. A read may wait for the
// client, so it cannot be in a turn, and a fast upload would keep its processor for
// 10 ms at a time.
type yieldingReader struct{ io.Reader }

func (r yieldingReader) Read(p []byte) (int, error) {
	runtime.Gosched()
	return r.Reader.Read(p)
}

// releaseBody stops counting the body. Nothing may still refer to any part of it.
func (x *Exchange) releaseBody() {
	x.Account.Release(x.bodyBytes)
	x.bodyBytes = 0
}

func bodyError(err error) error {
	tooLong, over := errors.AsType[*http.MaxBytesError](err)
	switch {
	case over:
		return Errorf(http.StatusRequestEntityTooLarge, "", "the request's body is larger than %d MiB, the limit of this route", tooLong.Limit>>20)
	case errors.Is(err, budget.ErrTooLarge):
		return Errorf(http.StatusRequestEntityTooLarge, "", "%v", err)
	case errors.Is(err, budget.ErrFull):
		return err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return Errorf(http.StatusRequestTimeout, "", "the request's body did not arrive in time")
	}
	return Errorf(http.StatusBadRequest, "", "cannot read the request's body: %v", err)
}

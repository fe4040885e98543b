package httpapi

import (
	jsonv1 "encoding/json"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"iter"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
)

const (
	// sliceBytes is how much of a large value is encoded in one turn, and then sent.
	sliceBytes = 16 << 10
	// sliceCost is about how long that takes, for logprobs.
	sliceCost = time.Millisecond
)

// List is a JSON array whose items are made as they are written, so that a large
// response is never in memory as a whole. It can be written only once.
type List[T any] iter.Seq[T]

// MarshalJSONTo writes the items, or null for a nil list.
func (l List[T]) MarshalJSONTo(e *jsontext.Encoder) error {
	if l == nil {
		return e.WriteToken(jsontext.Null)
	}
	if err := e.WriteToken(jsontext.BeginArray); err != nil {
		return err
	}
	for item := range l {
		if err := json.MarshalEncode(e, item); err != nil {
			return err
		}
	}
	return e.WriteToken(jsontext.EndArray)
}

// ListOf returns the list of what convert makes of each item.
func ListOf[S, T any](items []S, convert func(S) T) List[T] {
	return func(yield func(T) bool) {
		for _, item := range items {
			if !yield(convert(item)) {
				return
			}
		}
	}
}

// encode appends value and a newline to what is unsent. Of a large value it sends
// all but the end, under the given status if the header has yet to go.
func (x *Exchange) encode(status int, value any) error {
	w := &sliceWriter{x: x, status: status}
	defer w.endTurn()
	err := json.MarshalWrite(w, value, jsonv1.DefaultOptionsV1(), jsontext.EscapeForHTML(false))
	x.unsent.WriteByte('\n')
	return err
}

// sliceWriter collects an encoder's output. After each slice it gives up the
// processor, sends the slice, and waits for another turn.
type sliceWriter struct {
	x      *Exchange
	status int
	turn   *budget.Turn // nil during the first slice, which is all of most values
}

func (w *sliceWriter) Write(p []byte) (n int, err error) {
	x := w.x
	for n < len(p) {
		if x.unsent.Len() >= sliceBytes {
			w.endTurn()
			x.commit(w.status, jsonType)
			if err := x.flush(); err != nil {
				return n, err
			}
			if w.turn, err = x.Account.Turn(x.Request.Context(), sliceCost); err != nil {
				return n, err
			}
		}
		written, _ := x.unsent.Write(p[n:min(n+sliceBytes, len(p))]) // A Buffer takes all.
		n += written
	}
	return n, nil
}

func (w *sliceWriter) endTurn() {
	if w.turn != nil {
		w.turn.End()
	}
}

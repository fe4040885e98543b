package turn

import (
	"encoding/json"
	"strings"
)

// writer turns what a dialect finds into events, in the order that [Kind] promises.
// It drops the white space around calls, except what follows one between two
// stretches of content.
type writer struct {
	events []Event
	// last is the text of the last event, which grows while its kind stays the same.
	last   strings.Builder
	spaces trimmer
	// object holds the arguments of the latest call.
	object []byte
	// afterCall is set from the start of a call until content follows.
	inCall, afterCall, hasContent bool
}

func newWriter(mayCall bool) writer {
	if !mayCall {
		return writer{}
	}
	return writer{spaces: trimmer{set: space}}
}

// reason writes reasoning.
func (w *writer) reason(text string) { w.write(Reasoning, text) }

// text writes content.
func (w *writer) text(text string) {
	if text = w.spaces.pass(text); text == "" {
		return
	}
	if w.afterCall && !w.hasContent {
		text = strings.TrimLeft(text, space)
	}
	w.afterCall, w.hasContent = false, true
	w.write(Text, text)
}

// startCall begins a call, which cannot be taken back.
func (w *writer) startCall(name string) {
	w.breakCall()
	w.spaces.release()
	w.events = append(w.events, Event{Kind: CallStart, Call: Call{Name: name}})
	w.inCall, w.afterCall, w.object = true, true, w.object[:0]
}

// arguments writes more of the JSON object of the call that has been started.
func (w *writer) arguments(text string) {
	w.object = append(w.object, text...)
	w.write(CallArguments, text)
}

// endCall ends a call. It is broken if its arguments are not JSON, and so is one that
// the dialect does not end.
func (w *writer) endCall() {
	w.events, w.inCall = append(w.events, Event{Kind: CallEnd, Broken: !json.Valid(w.object)}), false
}

func (w *writer) breakCall() {
	if w.inCall {
		w.events, w.inCall = append(w.events, Event{Kind: CallEnd, Broken: true}), false
	}
}

func (w *writer) write(kind Kind, text string) {
	if text == "" {
		return
	}
	if kind != CallArguments {
		w.breakCall()
	}
	if n := len(w.events); n == 0 || w.events[n-1].Kind != kind {
		w.events = append(w.events, Event{Kind: kind})
		w.last.Reset()
	}
	w.last.WriteString(text)
	w.events[len(w.events)-1].Text = w.last.String()
}

// finish writes what the end of the reply settles.
func (w *writer) finish() {
	if w.breakCall(); !w.afterCall {
		w.write(Text, w.spaces.release())
	}
}

// take returns the events since it was last called.
func (w *writer) take() []Event {
	events := w.events
	w.events = nil
	return events
}

// trimmer holds back the characters of a set until other text follows them.
type trimmer struct {
	set  string
	held []byte
}

func (t *trimmer) pass(text string) string {
	body := strings.TrimRight(text, t.set)
	tail := text[len(body):]
	if body != "" {
		body = t.release() + body
	}
	t.held = append(t.held, tail...)
	return body
}

func (t *trimmer) release() string {
	held := string(t.held)
	t.held = t.held[:0]
	return held
}

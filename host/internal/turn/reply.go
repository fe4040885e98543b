package turn

import (
	"crypto/rand"
	"strings"

	"github.com/belay-engine/belay/host"
)

// Reply turns the engine's outputs for one request into events. Joined, the events
// are the same however the text is cut into pieces, and they take time in proportion
// to its length.
type Reply struct {
	syntax
	singleCall bool
	// knownOnly drops the calls of tools that the syntax does not list.
	knownOnly bool
	samples   []sample
}

type sample struct {
	scanner *scanner // nil until the first piece, and if the model has no dialect to read
	started bool
	usage   Usage
	// calls counts the calls that were kept, and dropping says that the latest was not.
	calls    int
	dropping bool
}

func newReply(s syntax, samples int, singleCall bool) *Reply {
	return &Reply{syntax: s, singleCall: singleCall, samples: make([]sample, samples)}
}

// Plain reports whether the reply can have neither reasoning nor calls.
func (r *Reply) Plain() bool { return r.thinking == doesNotThink && r.calls.readCalls == nil }

// Read returns the events of a sample's next piece. Text that cannot yet be placed
// is held back until a later one.
func (r *Reply) Read(piece host.Output) []Event {
	s, last := &r.samples[piece.Index], piece.FinishReason != ""
	events, first := make([]Event, 0, 3), !s.started
	if s.started = true; first {
		events = append(events, Event{Kind: Start, Piece: &piece})
	}
	for _, e := range r.parse(s, piece) {
		if e.Kind == CallStart {
			_, known := r.tools[e.Call.Name]
			if s.dropping = r.singleCall && s.calls > 0 || r.knownOnly && !known; !s.dropping {
				s.calls++
			}
			e.Call.ID = "call_" + strings.ToLower(rand.Text())
		}
		if e.Kind == Reasoning || e.Kind == Text || !s.dropping {
			events = append(events, e)
		}
	}
	if piece.Text = ""; piece.FinishReason == host.FinishStop && s.calls > 0 {
		piece.FinishReason = FinishCalls
	}
	s.usage.Add(piece, first)
	if events = append(events, Event{Kind: Tokens, Piece: &piece, Usage: s.usage}); last {
		events = append(events, Event{Kind: Finish, Piece: &piece, Usage: s.usage})
	}
	for i := range events {
		events[i].Sample = piece.Index
	}
	return events
}

func (r *Reply) parse(s *sample, piece host.Output) []Event {
	switch last := piece.FinishReason != ""; {
	case r.scanned():
		if s.scanner == nil {
			s.scanner = newScanner(&r.syntax)
		}
		s.scanner.cutShort = last && piece.FinishReason != host.FinishStop
		return s.scanner.feed(piece.Text, last)
	case piece.Text == "":
		return nil
	}
	return []Event{{Kind: Text, Text: piece.Text}}
}

// Close frees the parsers of the samples that have not finished.
func (r *Reply) Close() {
	for _, s := range r.samples {
		if s.scanner != nil {
			s.scanner.stop()
		}
	}
}

package host

import (
	"context"
	"io"
	"sync"
)

// Stream delivers the outputs of running requests, a piece per sample and step.
// It holds whatever its reader has not taken, so a slow reader delays nobody.
type Stream struct {
	ctx     context.Context
	cancel  context.CancelFunc
	samples int
	// stopAbort keeps the end of ctx from aborting the samples.
	stopAbort func() bool

	mu         sync.Mutex
	pieces     []Output
	unfinished int
	err        error
	changed    chan struct{} // holds a signal while there may be news
}

func openStream(ctx context.Context, inbox *inbox, samples []*sample) (*Stream, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s := &Stream{samples: len(samples), unfinished: len(samples), changed: make(chan struct{}, 1)}
	for _, sample := range samples {
		sample.stream = s
	}
	if err := inbox.add(samples); err != nil {
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancel(ctx)
	s.stopAbort = context.AfterFunc(s.ctx, func() { inbox.abort(samples) })
	return s, nil
}

// Samples returns the number of samples, which bounds [Output.Index].
func (s *Stream) Samples() int { return s.samples }

// Recv waits for the next piece of any sample, and returns [io.EOF] once every
// sample has ended. Any other error is the context's or the engine's, and ends
// them all. One goroutine at a time may call it.
func (s *Stream) Recv() (Output, error) {
	for s.ctx.Err() == nil {
		if piece, ok, err := s.pop(); ok || err != nil {
			return piece, err
		}
		select {
		case <-s.changed:
		case <-s.ctx.Done():
		}
	}
	return Output{}, s.ctx.Err()
}

// Close aborts the samples that have not ended. Every stream must be closed.
func (s *Stream) Close() {
	s.mu.Lock()
	if s.unfinished == 0 {
		s.stopAbort()
	}
	s.mu.Unlock()
	s.cancel()
}

func (s *Stream) pop() (piece Output, ok bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case len(s.pieces) > 0:
		piece, s.pieces[0] = s.pieces[0], Output{}
		s.pieces = s.pieces[1:]
		return piece, true, nil
	case s.unfinished == 0:
		return piece, false, io.EOF
	}
	return piece, false, s.err
}

func (s *Stream) push(piece Output) {
	s.mu.Lock()
	s.pieces = append(s.pieces, piece)
	if piece.FinishReason != "" {
		s.unfinished--
	}
	s.mu.Unlock()
	signal(s.changed)
}

func (s *Stream) fail(err error) {
	s.mu.Lock()
	s.err = err
	s.mu.Unlock()
	signal(s.changed)
}

// signal leaves a signal in a channel of capacity 1, unless one is there.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

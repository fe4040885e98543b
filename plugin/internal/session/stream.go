package session

import (
	"context"
	"errors"
	"io"
)

// Stream is the plugin's end of a revision's step stream.
type Stream[Request, Response any] interface {
	Context() context.Context
	Recv() (*Request, error)
	Send(*Response) error
}

// Serve answers each request on the stream until it ends. Once the worker is
// warm the device goroutine itself receives, which saves a wake-up per step.
// Until then it stays free for the life-cycle calls.
func Serve[Request, Response any](s *Session, stream Stream[Request, Response], answer func(*Runner, *Request) *Response) error {
	serveFrom := func(req *Request) (err error) {
		for {
			if err := stream.Send(answer(&s.runner, req)); err != nil || !s.order.takesSteps() {
				return err
			}
			if req, err = stream.Recv(); err != nil {
				return err
			}
		}
	}
	for {
		req, err := stream.Recv()
		if err == nil {
			err = s.do(stream.Context(), func() error { return serveFrom(req) })
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

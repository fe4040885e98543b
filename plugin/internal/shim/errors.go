package shim

import (
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/pb/commonv1"
)

// TransportError is an error that the plugin did not send: the connection or
// the stream broke.
type TransportError struct{ Reason string }

func (e *TransportError) Error() string { return e.Reason }

// Broken turns an error of the step stream, if there is one, into a
// [*TransportError].
func Broken(err error) error {
	if err == nil {
		return nil
	}
	return &TransportError{Reason: status.Convert(err).Message()}
}

// EncodeStatus turns an error into the status of a unary call.
func EncodeStatus(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, plugin.ErrRefused):
		return status.Error(codes.FailedPrecondition, text(err.Error()))
	}
	return status.Error(codes.Aborted, text(err.Error()))
}

// DecodeStatus is the inverse of [EncodeStatus].
func DecodeStatus(err error) error {
	switch s := status.Convert(err); s.Code() {
	case codes.FailedPrecondition:
		return plugin.Refuse("%s", s.Message())
	case codes.Aborted:
		return errors.New(s.Message())
	}
	return Broken(err)
}

// EncodeError turns an error into its form on the step stream.
func EncodeError(err error) *commonv1.Error {
	if err == nil {
		return nil
	}
	return &commonv1.Error{Message: text(err.Error()), Refused: errors.Is(err, plugin.ErrRefused)}
}

func decodeError(e *commonv1.Error) error {
	switch {
	case e == nil:
		return nil
	case e.GetRefused():
		return plugin.Refuse("%s", e.GetMessage())
	}
	return errors.New(e.GetMessage())
}

// Malformed reports an answer that breaks the protocol. It is no refusal: the
// host cannot tell what the plugin did.
func Malformed(format string, args ...any) error {
	return fmt.Errorf("malformed answer from the plugin: "+format, args...)
}

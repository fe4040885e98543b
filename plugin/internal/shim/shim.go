// Package shim holds what the revisions' shims share: the interface that the
// client drives, and both directions of every message in belay.common.v1.
//
// Encoding shares slices with its argument, since gRPC marshals before Send
// returns. Decoding takes over the message's slices.
package shim

import (
	"context"
	"strings"

	"github.com/belay-engine/belay/plugin"
)

// Host is the host's end of one revision's WorkerService. Every error is the
// plugin's own text, a refusal, or a [*TransportError].
type Host interface {
	InitWorker(ctx context.Context, cfg plugin.Config) error
	LoadModel(ctx context.Context) ([]plugin.CacheGroup, error)
	InitCache(ctx context.Context, cfg plugin.CacheConfig) (plugin.Limits, error)

	// Submit sends a step without waiting. It calls masks, unless that is nil
	// or the step is empty, as late as the revision allows.
	Submit(step *plugin.Step, masks func() []plugin.Mask) (Await, error)
}

// Await reads the answer to one submitted step. Each must be called once, in
// the order of submission.
type Await func() (*plugin.Output, error)

// Map applies f to each element. An empty slice gives nil.
func Map[From, To any](from []From, f func(From) To) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i, v := range from {
		to[i] = f(v)
	}
	return to
}

// TryMap is [Map] for a function that can fail.
func TryMap[From, To any](from []From, f func(From) (To, error)) (to []To, err error) {
	if len(from) == 0 {
		return nil, nil
	}
	to = make([]To, len(from))
	for i, v := range from {
		if to[i], err = f(v); err != nil {
			return nil, err
		}
	}
	return to, nil
}

// Integers converts between slices of integer types.
func Integers[To, From ~int | ~int64 | ~uint64](from []From) []To {
	return Map(from, func(v From) To { return To(v) })
}

// Strings converts between slices of string types.
func Strings[To, From ~string](from []From) []To {
	return Map(from, func(v From) To { return To(v) })
}

// text makes a vendor's string fit to send: protobuf rejects a whole message
// for one byte that is not UTF-8.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

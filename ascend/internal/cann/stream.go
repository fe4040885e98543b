//go:build linux && cgo

package cann

// #include <stdlib.h>
// #include "binding.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"
)

// ErrAborted is the result of every wait after [Stream.Abort].
var ErrAborted = errors.New("the stream was aborted")

// Stream is a queue of work on a device. Its methods only enqueue. After the
// first error they do nothing, until Synchronize has returned that error.
type Stream struct {
	lib      *Library
	c        *C.cann_stream
	reserve  func(size int) (Buffer, error)
	measured int
	err      error
	aborted  atomic.Bool

	graphs    []*Graph
	capturing *Graph
}

// NewStream makes a stream on the thread's device. Its operators run in turn,
// so they share one workspace. When that is too small the stream calls reserve
// for another of at least size bytes; enqueued work still uses the old one.
func (l *Library) NewStream(reserve func(size int) (Buffer, error)) (*Stream, error) {
	c := (*C.cann_stream)(C.malloc(C.sizeof_cann_stream))
	*c = C.cann_stream{api: l.api}
	if err := l.check("aclrtCreateStream", C.cann_create_stream(c)); err != nil {
		C.free(unsafe.Pointer(c))
		return nil, err
	}
	return &Stream{lib: l, c: c, reserve: reserve}, nil
}

// Destroy frees the stream, which must have been synchronized, and its graphs.
func (s *Stream) Destroy() error {
	defer C.free(unsafe.Pointer(s.c))
	return cmp.Or(s.destroyGraphs(), s.lib.check("aclrtDestroyStream", C.cann_destroy_stream(s.c)))
}

// Synchronize waits for the enqueued work, and returns the first error since
// the last wait.
func (s *Stream) Synchronize() error {
	if s.aborted.Load() {
		C.cann_abort(s.c) // For what has been enqueued since.
	}
	s.ok("aclrtSynchronizeStream", C.cann_synchronize(s.c))
	err := s.err
	s.err = nil
	if s.aborted.Load() {
		return ErrAborted
	}
	return err
}

// Abort drops the enqueued work, and ends a wait for it. Any goroutine may call it,
// until Destroy. If CANN refuses, the wait ends at HCCL's own timeout. It does not
// stop a replay; see [Stream.MayOutliveAbort].
func (s *Stream) Abort() {
	s.aborted.Store(true)
	done := make(chan struct{})
	go func() {
		defer close(done)
		// Never unlocked, so that the thread ends rather than stay bound to the device.
		runtime.LockOSThread()
		C.cann_abort(s.c)
	}()
	<-done
}

// MayOutliveAbort reports whether the stream was aborted while it or a peer has graphs.
// A replay runs on its graph's own streams, which CANN cannot abort. It may go on
// waiting in a collective, and may still use the memory of any rank.
func (s *Stream) MayOutliveAbort() bool { return s.aborted.Load() && s.lib.graphs.Load() > 0 }

// Err returns the first error since the last wait, as far as it is known without one.
func (s *Stream) Err() error { return s.err }

// Fail makes err, unless it is nil or not the first, the stream's error.
func (s *Stream) Fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

// ok reports whether the call just made succeeded, and fails the stream if not.
func (s *Stream) ok(call string, status C.aclError) bool {
	s.Fail(s.lib.check(call, status))
	return status == 0
}

// Upload enqueues a copy of src, which must not change until the next wait.
func (s *Stream) Upload(dst Addr, src Pinned) {
	if s.err == nil && len(src) > 0 {
		s.err = s.lib.check("aclrtMemcpyAsync",
			C.cann_upload_async(s.c, C.cann_addr(dst), start(src), C.size_t(len(src))))
	}
}

// Download enqueues a copy that fills dst.
func (s *Stream) Download(dst Pinned, src Addr) {
	if s.err == nil && len(dst) > 0 {
		s.err = s.lib.check("aclrtMemcpyAsync",
			C.cann_download_async(s.c, start(dst), C.cann_addr(src), C.size_t(len(dst))))
	}
}

// Measure calls run with operators that check their arguments but neither run
// nor touch their tensors. It then reserves the largest workspace they asked for.
func (s *Stream) Measure(run func()) {
	s.c.measuring, s.measured = true, 0
	run()
	s.c.measuring = false
	if s.err == nil && s.measured > int(s.c.workspace_size) {
		s.growWorkspace(s.measured)
	}
}

// Measuring reports whether the caller is within [Stream.Measure] or [Stream.Try].
func (s *Stream) Measuring() bool { return bool(s.c.measuring) }

// Try returns CANN's reason for refusing the arguments of an operator that run calls, or
// nil. They neither run nor touch their tensors, and a refusal does not fail the stream.
func (s *Stream) Try(run func()) error {
	if s.err != nil {
		return s.err
	}
	measuring, measured := s.c.measuring, s.measured
	s.c.measuring = true
	run()
	refusal := s.err
	s.c.measuring, s.measured, s.err = measuring, measured, nil
	return refusal
}

// Accepts reports whether [Stream.Try] returns nil.
func (s *Stream) Accepts(run func()) bool { return s.Try(run) == nil }

func (s *Stream) growWorkspace(size int) {
	var b Buffer
	if b, s.err = s.reserve(size); s.err == nil {
		s.c.workspace, s.c.workspace_size = C.cann_addr(b.Addr), C.uint64_t(b.Size)
	}
}

// launch calls an operator, and again if its workspace had to grow.
func (s *Stream) launch(name string, operator func() C.cann_result) {
	for s.err == nil {
		switch r := operator(); {
		case r.outcome == C.CANN_LAUNCHED:
			return
		case r.outcome == C.CANN_ABSENT:
			s.err = fmt.Errorf("the CANN in %s lacks %s; install a later release", s.lib.Root, name)
		case r.outcome == C.CANN_PHASE1_FAILED:
			s.err = s.lib.failure(name+"GetWorkspaceSize", r.status)
		case r.outcome == C.CANN_PHASE2_FAILED:
			s.err = s.lib.failure(name, r.status)
		case bool(s.c.measuring):
			s.measured = max(s.measured, int(r.workspace_size))
			return
		default:
			s.growWorkspace(int(r.workspace_size))
		}
	}
}

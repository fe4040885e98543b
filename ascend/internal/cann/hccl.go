//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

import (
	"fmt"
	"path/filepath"
)

// loadHCCL runs on first use, so that one device needs no HCCL. From CANN 9 the
// calls that make a communicator are in a library of their own.
func (l *Library) loadHCCL() (*C.hccl_api, error) {
	dir := filepath.Join(l.Root, "lib64")
	names := firstPresent(dir, []string{"libhccl.so", "libhcomm.so"}, []string{"libhccl.so"})
	if names == nil {
		return nil, fmt.Errorf("%s has no libhccl.so, which tensor parallelism needs; install CANN's operator package for this chip", dir)
	}
	api := new(C.hccl_api)
	for _, name := range names {
		if err := loadLibrary(l.Root, name, func(path *C.char) *C.char { return C.hccl_load(api, path) }); err != nil {
			return nil, err
		}
	}
	if name := C.hccl_missing(api); name != nil {
		return nil, lacks(dir, name)
	}
	return api, nil
}

// RootInfo returns what the ranks of a new communicator need to find each other.
// On a card it opens a listening socket.
func (l *Library) RootInfo() ([]byte, error) {
	api, err := l.hccl()
	if err != nil {
		return nil, err
	}
	root := make([]byte, C.HCCL_ROOT_INFO_BYTES)
	return root, l.check("HcclGetRootInfo", C.hccl_root_info(api, start(root)))
}

// Communicator is one rank's end of a group of devices. Its collectives take
// vectors of a 16-bit type, and are enqueued on its stream.
type Communicator struct {
	api    *C.hccl_api
	stream *Stream
	handle C.cann_handle
}

// Join makes the stream's device one of size ranks, and waits for the others.
func (s *Stream) Join(root []byte, rank, size int) (*Communicator, error) {
	api, err := s.lib.hccl()
	if err != nil {
		return nil, err
	}
	if len(root) != C.HCCL_ROOT_INFO_BYTES {
		return nil, fmt.Errorf("HCCL's root info has %d bytes, not %d", C.HCCL_ROOT_INFO_BYTES, len(root))
	}
	var handle C.cann_handle
	status := C.hccl_join(api, start(root), C.uint32_t(rank), C.uint32_t(size), &handle)
	if err := s.lib.check("HcclCommInitRootInfo", status); err != nil {
		return nil, err
	}
	return &Communicator{api, s, handle}, nil
}

// Destroy frees the communicator. Its stream must have been synchronized.
func (c *Communicator) Destroy() error {
	return c.stream.lib.check("HcclCommDestroy", C.hccl_destroy(c.api, c.handle))
}

// AllReduce writes the sum of the ranks' x to out.
func (c *Communicator) AllReduce(out Addr, x Tensor) {
	if s := c.stream; s.takesCollectives() {
		s.ok("HcclAllReduce", C.hccl_all_reduce(c.api, c.handle, s.c, C.cann_addr(out), x.c))
	}
}

// AllGather writes each rank's x to out, one after another.
func (c *Communicator) AllGather(out Addr, x Tensor) {
	if s := c.stream; s.takesCollectives() {
		s.ok("HcclAllGather", C.hccl_all_gather(c.api, c.handle, s.c, C.cann_addr(out), x.c))
	}
}

// takesCollectives fails a stream that was aborted. A collective would wait there
// for ranks that have left, and the launches behind it could fill the stream's queue.
func (s *Stream) takesCollectives() bool {
	if s.aborted.Load() {
		s.Fail(ErrAborted)
	}
	return s.err == nil && !bool(s.c.measuring)
}

//go:build linux && cgo

package ascend

import (
	"cmp"
	"fmt"

	"github.com/belay-engine/belay/ascend/internal/cann"
)

const (
	// hugePage is the unit that CANN allocates in, for sizes above half of it.
	hugePage = 2 << 20
	// CANN rounds a size up to a multiple of allocPadding, and adds that again.
	allocPadding = 32
)

// arena owns a device's allocations. It frees none before the end, because
// CANN's free does not wait for the work that uses the memory.
type arena struct {
	lib    *cann.Library
	device []cann.Buffer
	pinned []cann.Pinned
	// used counts the device bytes taken. The fall in the card's free memory
	// would count a neighbour's too.
	used int64
}

func (a *arena) alloc(size int) (cann.Buffer, error) {
	b, err := a.lib.Malloc(size)
	if err != nil {
		return b, fmt.Errorf("allocating %d bytes on the device, after %d: %w", size, a.used, err)
	}
	a.device = append(a.device, b)
	unit := cann.CopyAlignment
	if size > hugePage/2 {
		unit = hugePage
	}
	a.used += int64(roundUp(roundUp(size, allocPadding)+allocPadding, unit))
	return b, nil
}

func (a *arena) allocPinned(size int) (cann.Pinned, error) {
	p, err := a.lib.MallocHost(size)
	if err != nil {
		return nil, fmt.Errorf("pinning %d bytes: %w", size, err)
	}
	a.pinned = append(a.pinned, p)
	return p, nil
}

// free frees everything, and returns the first error.
func (a *arena) free() (err error) {
	for _, b := range a.device {
		err = cmp.Or(err, a.lib.Free(b))
	}
	for _, p := range a.pinned {
		err = cmp.Or(err, a.lib.FreeHost(p))
	}
	*a = arena{lib: a.lib}
	return err
}

// scratch is device memory whose contents matter to one operator only.
type scratch struct {
	buffer cann.Buffer
	// storage is the buffer's address, boxed once so that a step allocates nothing.
	storage any
}

// reserve returns at least size bytes. Growing by half or more bounds what the
// outgrown buffers waste.
func (s *scratch) reserve(a *arena, size int) (cann.Buffer, error) {
	if size > s.buffer.Size {
		b, err := a.alloc(max(size, s.buffer.Size*3/2))
		if err != nil {
			return b, err
		}
		s.buffer, s.storage = b, b.Addr
	}
	return s.buffer, nil
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

// Package arena hands out large buffers from anonymous mappings. They start as
// zeros, take memory only as they are written, and cost the garbage collector
// nothing.
package arena

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	hugePage = 2 << 20
	// chunk is the least that is mapped at once, so that small buffers share
	// huge pages.
	chunk = 64 << 20
	// alignment is a cache line; from smallPage bytes up, it is a page.
	alignment, smallPage = 64, 4096
)

// Arena owns buffers until it is closed. The zero value is ready for use.
type Arena struct {
	// Huge asks for huge pages, which suit buffers that are written in full.
	// Otherwise they are declined, so that a sparse buffer stays small.
	Huge bool
	// Place, unless it is nil, is given each mapping before any of it is written.
	Place func(mapping []byte)

	mappings [][]byte
	free     []byte
	used     int64
}

// Bytes returns a buffer of n bytes that starts on a cache line.
func (a *Arena) Bytes(n int) ([]byte, error) {
	if n >= smallPage {
		a.free = align(a.free, smallPage)
	}
	if n > len(a.free) {
		// Each mapping wastes a part of its last huge page, so they grow.
		mapping, err := unix.Mmap(-1, 0, max(n, chunk*(1+len(a.mappings)))+hugePage, unix.PROT_READ|unix.PROT_WRITE,
			unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
		if err != nil {
			return nil, fmt.Errorf("cannot map %d MiB of memory: %w", n>>20, err)
		}
		advise(mapping, a.Huge)
		if a.Place != nil {
			a.Place(mapping)
		}
		a.mappings, a.free = append(a.mappings, mapping), align(mapping, hugePage)
	}
	buffer := a.free[:n:n]
	a.free = align(a.free[n:], alignment)
	a.used += int64(n)
	return buffer, nil
}

// Float32s returns a buffer of n elements that starts on a cache line.
func (a *Arena) Float32s(n int) ([]float32, error) {
	buffer, err := a.Bytes(4 * n)
	return View[float32](buffer), err
}

// Grow replaces *buffer by one of n elements, unless it has that many already. T
// must hold no pointers. The old buffer stays in the arena.
func Grow[T any](a *Arena, buffer *[]T, n int) error {
	if n <= len(*buffer) {
		return nil
	}
	data, err := a.Bytes(n * int(unsafe.Sizeof((*buffer)[0])))
	if err == nil {
		*buffer = unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), n)
	}
	return err
}

// Used returns the bytes handed out, whether or not they have been written.
func (a *Arena) Used() int64 { return a.used }

// Close unmaps every buffer.
func (a *Arena) Close() error {
	var err error
	for _, mapping := range a.mappings {
		err = errors.Join(err, unix.Munmap(mapping))
	}
	*a = Arena{Huge: a.Huge, Place: a.Place}
	return err
}

// View returns the memory of s, which must be suitably aligned, as elements of
// another type.
func View[To, From byte | uint16 | uint32 | float32](s []From) []To {
	n := uintptr(len(s)) * unsafe.Sizeof(From(0)) / unsafe.Sizeof(To(0))
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), n)
}

// align drops the bytes of b before the first multiple of to.
func align(b []byte, to uintptr) []byte {
	skip := -uintptr(unsafe.Pointer(unsafe.SliceData(b))) % to
	return b[min(int(skip), len(b)):]
}

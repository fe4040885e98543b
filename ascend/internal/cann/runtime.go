//go:build linux && cgo

package cann

// #include "binding.h"
import "C"

import (
	"errors"
	"unsafe"
)

// Addr is an address in device memory.
type Addr uintptr

// Buffer is a range of device memory.
type Buffer struct {
	Addr Addr
	Size int
}

// Pinned is host memory that the device copies from and to asynchronously.
type Pinned []byte

// CopyAlignment divides both addresses of an asynchronous copy, and the address
// of every allocation.
const CopyAlignment = 64

// Version returns the release of the package "runtime", such as "8.5.0", or of
// "driver". CANN looks for the first under ASCEND_HOME_PATH.
func (l *Library) Version(pkg string) (string, error) {
	var version [C.ACL_PKG_VERSION_MAX_SIZE]C.char
	name := (*C.char)(start([]byte(pkg + "\x00")))
	err := l.check("aclsysGetVersionStr", C.cann_version(l.api, name, &version[0]))
	return C.GoString(&version[0]), err
}

// Init starts the runtime, unless it has been started.
func (l *Library) Init() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.abandoned {
		return errors.New("an aborted graph may still be running on a device, which only the end of this process frees; start the plugin again")
	}
	if l.users == 0 {
		if status := C.cann_init(l.api); status != 0 && status != C.ACL_ERROR_REPEAT_INITIALIZE {
			return l.failure("aclInit", status)
		}
	}
	l.users++
	return nil
}

// Finalize undoes Init, and stops the runtime after its last user. Init may follow.
func (l *Library) Finalize() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.users--; l.users > 0 {
		return nil
	}
	return l.check("aclFinalize", C.cann_finalize(l.api))
}

// Abandon takes the place of Finalize for a user that cannot free what it holds.
// The runtime then stays up until the process ends, and Init fails.
func (l *Library) Abandon() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.abandoned = true
}

// SocName returns the chip's name, such as "Ascend910B3".
func (l *Library) SocName() (string, error) {
	name := C.cann_soc_name(l.api)
	if name == nil {
		return "", l.failure("aclrtGetSocName", -1)
	}
	return C.GoString(name), nil
}

// DeviceCount returns the number of visible devices.
func (l *Library) DeviceCount() (int, error) {
	var count C.uint32_t
	err := l.check("aclrtGetDeviceCount", C.cann_device_count(l.api, &count))
	return int(count), err
}

// SetDevice binds the calling thread to a device, which the calls below use.
func (l *Library) SetDevice(id int) error {
	return l.check("aclrtSetDevice", C.cann_set_device(l.api, C.int32_t(id)))
}

// ResetDevice undoes SetDevice.
func (l *Library) ResetDevice(id int) error {
	return l.check("aclrtResetDevice", C.cann_reset_device(l.api, C.int32_t(id)))
}

// MemInfo returns the device's free and total memory, in bytes.
func (l *Library) MemInfo() (free, total int64, err error) {
	var cFree, cTotal C.size_t
	err = l.check("aclrtGetMemInfo", C.cann_mem_info(l.api, &cFree, &cTotal))
	return int64(cFree), int64(cTotal), err
}

// Malloc allocates device memory of undefined contents. The size is positive.
func (l *Library) Malloc(size int) (Buffer, error) {
	var addr C.cann_addr
	if err := l.check("aclrtMalloc", C.cann_malloc(l.api, &addr, C.size_t(size))); err != nil {
		return Buffer{}, err
	}
	return Buffer{Addr(addr), size}, nil
}

// Free frees b at once, even if enqueued work uses it.
func (l *Library) Free(b Buffer) error {
	return l.check("aclrtFree", C.cann_free(l.api, C.cann_addr(b.Addr)))
}

// MallocHost allocates pinned memory. The size is positive.
func (l *Library) MallocHost(size int) (Pinned, error) {
	var host unsafe.Pointer
	if err := l.check("aclrtMallocHost", C.cann_malloc_host(l.api, &host, C.size_t(size))); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(host), size), nil
}

// FreeHost frees what MallocHost returned.
func (l *Library) FreeHost(p Pinned) error {
	return l.check("aclrtFreeHost", C.cann_free_host(l.api, start(p)))
}

// Zero clears b at once, ahead of any enqueued work.
func (l *Library) Zero(b Buffer) error {
	return l.check("aclrtMemset", C.cann_zero(l.api, C.cann_addr(b.Addr), C.size_t(b.Size)))
}

// Upload copies src to the device at once, ahead of any enqueued work.
func (l *Library) Upload(dst Addr, src []byte) error {
	return l.check("aclrtMemcpy", C.cann_upload(l.api, C.cann_addr(dst), start(src), C.size_t(len(src))))
}

func start(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }

package numa

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxCPUs is the most that Linux can be built for. A smaller mask could not be read.
const maxCPUs = 8192

// OS returns this machine's System.
func OS() System { return linux{} }

type linux struct{}

func (linux) BindThread(cpus []int) (restore func() error, err error) {
	before, mask := unix.NewCPUSet(maxCPUs), unix.NewCPUSet(maxCPUs)
	if err := unix.SchedGetaffinityDynamic(0, before); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	for _, cpu := range cpus {
		mask.Set(cpu)
	}
	return func() error { return setAffinity(before) }, setAffinity(mask)
}

func setAffinity(mask unix.CPUSetDynamic) error {
	return os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinityDynamic(0, mask))
}

func (linux) HasMemoryPolicy() bool {
	var mode int32
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&mode)), 0, 0, 0, 0, 0)
	return errno == 0 && mode != unix.MPOL_DEFAULT
}

func (linux) Prefer(memory []byte, node int) error {
	return mbind(memory, unix.MPOL_PREFERRED, []int{node})
}

func (linux) Interleave(memory []byte, nodes []int) error {
	return mbind(memory, unix.MPOL_INTERLEAVE, nodes)
}

func mbind(memory []byte, mode uintptr, nodes []int) error {
	var mask unix.CPUSet // Its 1,024 bits are also the most nodes that Linux can have.
	for _, node := range nodes {
		mask.Set(node)
	}
	start := uintptr(unsafe.Pointer(unsafe.SliceData(memory)))
	skip := min(-start%uintptr(os.Getpagesize()), uintptr(len(memory)))
	if skip == uintptr(len(memory)) {
		return nil
	}
	// The kernel rounds the length up to pages, and reads one bit fewer than it is told.
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, start+skip, uintptr(len(memory))-skip, mode, uintptr(unsafe.Pointer(&mask)), 8*unsafe.Sizeof(mask)+1, 0)
	if errno != 0 {
		return os.NewSyscallError("mbind", errno)
	}
	return nil
}

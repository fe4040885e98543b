package pool

import "golang.org/x/sys/unix"

// yield offers the core to another thread, such as the one that is waited for.
func yield() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

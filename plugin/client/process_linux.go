package client

import "syscall"

// processAttributes gives the plugin a process group of its own, which Ctrl-C
// does not reach, and has the kernel end it with the host even if it is stopped.
func processAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

//go:build !linux

package client

import "syscall"

// processAttributes gives the plugin a process group of its own, which Ctrl-C
// does not reach. The lifeline ends it with the host.
func processAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}

// tieGroup does nothing: only Linux can kill a group when the host dies.
func tieGroup(int) (release func()) { return func() {} }

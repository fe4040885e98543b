package client

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// processAttributes gives the plugin a process group of its own, which Ctrl-C
// does not reach, and has the kernel end it with the host even if it is stopped.
func processAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// tieGroup has the kernel kill a process group when this process ends or calls
// release. The parent-death signal does not reach a plugin's children.
//
// Closing one end of a pipe signals the owner of the other, if that is in
// O_ASYNC mode. Both ends are set up so, since either may be closed first. Where
// that fails, the children are merely left as they would have been.
func tieGroup(pgid int) (release func()) {
	r, w, err := os.Pipe()
	if err != nil {
		return func() {}
	}
	for _, end := range []*os.File{r, w} {
		for _, setting := range [][2]int{{unix.F_SETOWN, -pgid}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETFL, unix.O_ASYNC}} {
			_, _ = unix.FcntlInt(end.Fd(), setting[0], setting[1])
		}
	}
	return func() { _, _ = r.Close(), w.Close() }
}

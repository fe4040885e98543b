package client

import (
	"io"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/belay-engine/belay/plugin/internal/handshake"
)

const (
	// drainTimeout bounds the wait for a dead plugin's output, whose pipes a child
	// outside its group may hold open.
	drainTimeout = 250 * time.Millisecond
	// killTimeout bounds the wait for a killed plugin, which a stuck driver can
	// hold in the kernel for ever.
	killTimeout = time.Minute
)

// process is a running plugin and its process group.
type process struct {
	pid    int
	done   chan struct{} // closed once it has exited and its output is read
	killed chan struct{} // holds a signal once it has been sent SIGKILL
	status syscall.WaitStatus

	mu     sync.Mutex
	reaped bool // its id may now be another's
}

// startProcess runs cmd, and passes on each line of its two outputs.
func startProcess(cmd *exec.Cmd, stdout, stderr func(line string)) (*process, error) {
	var pipes [3]struct{ r, w *os.File }
	closePipes := func() {
		for _, p := range pipes {
			_, _ = p.r.Close(), p.w.Close()
		}
	}
	for i := range pipes {
		var err error
		if pipes[i].r, pipes[i].w, err = os.Pipe(); err != nil {
			closePipes()
			return nil, err
		}
	}
	out, errs, lifeline := pipes[0], pipes[1], pipes[2]
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = out.w, errs.w, []*os.File{lifeline.r}
	cmd.Env = append(cmd.Env, handshake.LifelineEnv+"=3")
	cmd.SysProcAttr = processAttributes()

	p := &process{done: make(chan struct{}), killed: make(chan struct{}, 1)}
	started := make(chan error)
	go func() {
		// The parent-death signal comes when the thread that forked exits, so
		// this goroutine keeps that thread until the plugin has gone.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.done)
		defer closePipes()

		err := cmd.Start()
		_, _, _ = out.w.Close(), errs.w.Close(), lifeline.r.Close()
		if err != nil {
			started <- err
			return
		}
		p.pid = cmd.Process.Pid
		release := tieGroup(p.pid)
		defer release()
		started <- nil

		var readers sync.WaitGroup
		readers.Go(func() { readLines(out.r, stdout) })
		readers.Go(func() { readLines(errs.r, stderr) })
		p.await(func() syscall.WaitStatus { return p.reap(cmd) })
		deadline := time.Now().Add(drainTimeout)
		_, _ = out.r.SetReadDeadline(deadline), errs.r.SetReadDeadline(deadline)
		readers.Wait()
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

func readLines(r io.Reader, emit func(string)) {
	w := &lineWriter{emit: emit}
	_, _ = io.Copy(w, r)
	w.flush()
}

// await sets the status to what reap returns. A process that outlasts a kill by
// killTimeout counts as ended, and is reaped whenever the kernel lets it go.
func (p *process) await(reap func() syscall.WaitStatus) {
	exited := make(chan syscall.WaitStatus, 1)
	go func() { exited <- reap() }()
	var late <-chan time.Time
	for killed := p.killed; ; {
		select {
		case p.status = <-exited:
			return
		case <-killed:
			killed, late = nil, time.After(killTimeout)
		case <-late:
			p.status = syscall.WaitStatus(syscall.SIGKILL)
			return
		}
	}
}

// reap waits for the plugin, and ends any children that it left.
func (p *process) reap(cmd *exec.Cmd) (status syscall.WaitStatus) {
	_ = cmd.Wait()
	if cmd.ProcessState != nil {
		status = cmd.ProcessState.Sys().(syscall.WaitStatus)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = syscall.Kill(-p.pid, syscall.SIGKILL)
	p.reaped = true
	return status
}

// kill ends the plugin and its group, without waiting.
func (p *process) kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.reaped {
		// The second signal is for a plugin that has left its group.
		_, _ = syscall.Kill(-p.pid, syscall.SIGKILL), syscall.Kill(p.pid, syscall.SIGKILL)
	}
	select {
	case p.killed <- struct{}{}:
	default:
	}
}

// exitError describes the end of the process, once done is closed.
func (p *process) exitError(path, stderr string) *ExitError {
	e := &ExitError{Path: path, Code: p.status.ExitStatus(), Stderr: stderr}
	if p.status.Signaled() {
		e.Signal = p.status.Signal()
	}
	return e
}

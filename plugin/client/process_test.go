package client_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
	"github.com/belay-engine/belay/plugin/internal/handshake"
)

// gone counts a zombie as gone: a container may have nobody to reap an orphan.
func gone(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return syscall.Kill(pid, 0) != nil || bytes.Contains(stat, []byte(") Z "))
}

func requireGone(t *testing.T, pid int) {
	t.Helper()
	if !assert.Eventually(t, func() bool { return gone(pid) }, 2*time.Second, 5*time.Millisecond) {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
}

// stop returns once the plugin has stopped.
func stop(t *testing.T, c *client.Client) {
	require.NoError(t, syscall.Kill(c.PID(), syscall.SIGSTOP))
	require.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		_, err := c.Describe(ctx)
		return err == context.DeadlineExceeded
	}, 10*time.Second, time.Millisecond)
}

// requireExit returns the error's Stderr.
func requireExit(t *testing.T, err error, code int, signal syscall.Signal) string {
	t.Helper()
	var exit *client.ExitError
	require.ErrorAs(t, err, &exit)
	assert.Equal(t, code, exit.Code)
	assert.Equal(t, signal, exit.Signal)
	return exit.Stderr
}

func TestEveryCallReportsTheDeathOfThePlugin(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		order        plugin.Capability
		code         int
		signal       syscall.Signal
		want, stderr string
	}{
		{"panic", 2, 0, "exited with status 2: panic: index out of range", "client_test.misbehave"},
		{"abort", 2, 0, "exited with status 2: SIGABRT: abort", "\ngoroutine "},
		{"exit", 7, 0, "exited with status 7: last words", "last words\n"},
		{"hang", -1, syscall.SIGKILL, "was ended by signal 9 (killed): hanging", "hanging\n"},
	} {
		t.Run(string(c.order), func(t *testing.T) {
			p := ready(t)
			require.NoError(t, p.Submit(decode(1, c.order), nil))
			if c.signal != 0 {
				require.Eventually(t, func() bool { return p.StderrTail() != "" }, 10*time.Second, time.Millisecond)
				require.NoError(t, syscall.Kill(p.PID(), c.signal))
			}
			_, err := p.Receive(t.Context())
			assert.Contains(t, requireExit(t, err, c.code, c.signal), c.stderr)
			assert.EqualError(t, err, "plugin "+self(t).Path+" "+c.want)

			<-p.Done()
			requireExit(t, p.Submit(decode(2), nil), c.code, c.signal)
			_, err = p.Describe(t.Context())
			requireExit(t, err, c.code, c.signal)
			assert.NoError(t, p.Close())
		})
	}
}

func TestAStoppedPluginHoldsNothingUp(t *testing.T) {
	t.Parallel()
	c := ready(t)
	stop(t, c)
	require.NoError(t, c.Submit(decode(1), nil))
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := c.Receive(ctx)
	require.Equal(t, context.DeadlineExceeded, err)
	require.ErrorContains(t, c.Submit(decode(2), nil), "can only be closed")

	require.ErrorContains(t, c.Close(), "did not shut down within 1.5s, and was killed")
	assert.True(t, gone(c.PID()))
}

func TestKillReleasesASubmitThatAStoppedPluginBlocks(t *testing.T) {
	t.Parallel()
	c := ready(t)
	stop(t, c)
	require.NoError(t, c.Submit(decode(1), masks(1<<20)), "more than the socket holds")
	time.AfterFunc(50*time.Millisecond, c.Kill)
	requireExit(t, c.Submit(decode(2), nil), -1, syscall.SIGKILL)
}

func TestKillEndsAHungCall(t *testing.T) {
	t.Parallel()
	c := start(t, options("plugin"))
	time.AfterFunc(50*time.Millisecond, c.Kill)
	_, err := c.Configure(t.Context(), plugin.Config{ModelDir: "hang"})
	requireExit(t, err, -1, syscall.SIGKILL)
}

func TestChildrenThatHoldStderrDoNotHideAnExit(t *testing.T) {
	t.Parallel()
	c := ready(t)
	spawn := func(order plugin.Capability) int {
		_, refusal := run(t, c, decode(1, order), nil)
		require.ErrorIs(t, refusal, plugin.ErrRefused)
		pid, err := strconv.Atoi(refusal.Error())
		require.NoError(t, err)
		return pid
	}
	child, daemon := spawn("spawn"), spawn("spawn daemon")
	defer func() { _ = syscall.Kill(daemon, syscall.SIGKILL) }()

	_, err := run(t, c, decode(1, "exit"), nil)
	assert.Equal(t, "last words\n", requireExit(t, err, 7, 0))
	requireGone(t, child)
}

func TestPluginOutlivesTheThreadThatStartedIt(t *testing.T) {
	t.Parallel()
	var c *client.Client
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		var err error
		c, err = client.Start(t.Context(), self(t), options("plugin"))
		started <- err
	}()
	require.NoError(t, <-started)
	group, err := syscall.Getpgid(c.PID())
	require.NoError(t, err)
	assert.Equal(t, c.PID(), group, "a signal to the host's group must not reach it")

	_, err = run(t, warm(t, c, settings()), decode(1), nil)
	assert.NoError(t, err)
	assert.NoError(t, c.Close())
}

func TestPluginDoesNotOutliveItsHost(t *testing.T) {
	// The wrapper's child gets no parent-death signal; a stopped plugin cannot
	// read its lifeline.
	wrapper := script(t, 0o755, fmt.Sprintf("#!/bin/sh\n%q &\necho $! >\"$1\"\nwait", self(t).Path))
	parent := script(t, 0o755, fmt.Sprintf("#!/bin/sh\nsleep 60 &\necho $! >\"$1\"\nexec %q", self(t).Path))
	for _, c := range []struct {
		name, path string
		signal     syscall.Signal
	}{
		{"host killed", self(t).Path, syscall.SIGKILL},
		{"host interrupted", self(t).Path, syscall.SIGINT},
		{"plugin stopped", self(t).Path, syscall.SIGKILL},
		{"plugin behind a wrapper", wrapper, syscall.SIGKILL},
		{"child of the plugin", parent, syscall.SIGKILL},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.path == parent && runtime.GOOS != "linux" {
				t.Skip("only Linux kills the plugin's group")
			}
			dir := shortTempDir(t)
			host := exec.CommandContext(t.Context(), self(t).Path, c.path, dir+"/pid")
			host.Env, host.Stderr = environment("host"), os.Stderr
			stdout, err := host.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, host.Start())
			var pid int
			_, err = fmt.Fscan(stdout, &pid)
			require.NoError(t, err)
			if data, err := os.ReadFile(dir + "/pid"); c.path != self(t).Path {
				require.NoError(t, err)
				_, err = fmt.Sscan(string(data), &pid)
				require.NoError(t, err)
			}
			if c.name == "plugin stopped" {
				require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
			}

			require.False(t, gone(pid))
			require.NoError(t, host.Process.Signal(c.signal))
			require.Error(t, host.Wait())
			requireGone(t, pid)
			assert.Empty(t, socketDirs(t, dir))
		})
	}
}

func TestWhateverThePluginPrintsReachesTheLog(t *testing.T) {
	t.Parallel()
	var log bytes.Buffer
	opts := options("noisy plugin")
	opts.Logger = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	c := warm(t, start(t, opts), settings())
	for id := range uint64(10) {
		_, err := run(t, c, decode(id, "print"), nil)
		require.NoError(t, err)
	}
	require.NoError(t, c.Close())

	for line, count := range map[string]int{
		`level=DEBUG msg="a constructor's line"`:        1,
		`level=DEBUG msg="and half a line"`:             1,
		`level=DEBUG msg="from C"`:                      10,
		`level=DEBUG msg="from Go"`:                     10,
		`level=WARN msg="too hot" degrees=1234567890`:   10,
		`level=DEBUG msg=` + strings.Repeat("x", 8<<10): 11,
	} {
		assert.Equal(t, count, strings.Count(log.String(), line+"\n"), "%.60s", line)
	}
	assert.True(t, strings.HasSuffix(c.StderrTail(), "}\nworker closed\n"))
	assert.InDelta(t, 60<<10, len(c.StderrTail()), 4<<10, "whole lines of at most 8 KiB, up to 64 KiB")
}

func TestPluginRunByHandSaysWhatItIs(t *testing.T) {
	cmd := exec.Command(self(t).Path)
	cmd.Env = environment("old plugin")
	out, err := cmd.CombinedOutput()
	require.EqualError(t, err, "exit status 2")
	assert.Contains(t, string(out), "This is a Belay platform plugin: fake v1.2, host API revisions 1,2.\n")
}

func TestHostsAttachInTurnToAPluginInADebugger(t *testing.T) {
	dir := shortTempDir(t)
	cmd := exec.CommandContext(t.Context(), self(t).Path, "--debug")
	cmd.Env = environment("plugin")
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	value, ok := strings.CutPrefix(strings.TrimSpace(line), handshake.AttachEnv+"=")
	require.True(t, ok, line)

	for _, revision := range client.Revisions() {
		c := warm(t, start(t, client.Options{Attach: value, Revisions: []int{revision}}), settings())
		assert.Equal(t, revision, c.Revision())
		assert.Equal(t, cmd.Process.Pid, c.PID())
		_, err = run(t, c, decode(1, "check the goroutine"), nil)
		require.NoError(t, err)
		if revision == 2 {
			c.Kill() // leaves a worker for the next host to close
			<-c.Done()
		}
		require.NoError(t, c.Close())
	}

	c := start(t, client.Options{Attach: value})
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	_, _ = io.Copy(io.Discard, stdout)
	require.NoError(t, cmd.Wait())
	<-c.Done()
	_, err = c.Describe(t.Context())
	require.ErrorContains(t, err, "is no longer attached")
	assert.Empty(t, socketDirs(t, dir))

	_, err = client.Start(t.Context(), client.Candidate{}, client.Options{Attach: value})
	require.ErrorContains(t, err, "cannot attach to the plugin at "+dir)
	_, err = client.Start(t.Context(), client.Candidate{}, client.Options{Attach: "nonsense"})
	require.ErrorContains(t, err, `BELAY_PLUGIN_ATTACH is "nonsense"`)
}

func TestExitErrorQuotesTheOpeningOfACrashReport(t *testing.T) {
	err := &client.ExitError{Path: "/p", Code: 2, Stderr: "loading\nSIGSEGV: segmentation violation\nPC=0x7f m=0 sigcode=1\n\nrflags 0x10246\n"}
	assert.EqualError(t, err, "plugin /p exited with status 2: SIGSEGV: segmentation violation")
}

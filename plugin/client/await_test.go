package client

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// No test can hold a real process in the kernel, so here it is the wait that sticks.
func TestAKilledPluginThatNeverExitsIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &process{killed: make(chan struct{}, 1), reaped: true} // so that no signal is sent
		stuck := make(chan syscall.WaitStatus)
		defer close(stuck)
		began := time.Now()
		time.AfterFunc(time.Hour, p.kill)

		p.await(func() syscall.WaitStatus { return <-stuck })
		assert.Equal(t, time.Hour+time.Minute, time.Since(began))
		assert.EqualError(t, p.exitError("/p", ""), "plugin /p was ended by signal 9 (killed)")
	})
}

func TestARoutineRecordIsNotGivenAsTheCauseOfAnExit(t *testing.T) {
	const routine, failure = `{"level":"INFO","msg":"loaded"}`, `{"level":"ERROR","msg":"failed"}`
	for stderr, cause := range map[string]string{routine: "", failure + "\n" + routine: ": " + failure, routine + "\noops": ": oops"} {
		assert.EqualError(t, &ExitError{Path: "/p", Code: 1, Stderr: stderr}, "plugin /p exited with status 1"+cause)
	}
}

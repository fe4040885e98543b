//go:build stress && linux

package stress

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// watchArg makes the test binary the client of an ordinary stream. It is a process of
// its own, so that the goroutines of the load cannot delay its readings of the clock.
const watchArg = "watch-stream"

// watch starts a stream. It returns a function that ends it, and gives the longest
// that it waited for a token, beyond the plugin's own step.
func (s *server) watch(t *testing.T, fields string) (stop func() time.Duration) {
	return s.watchRoute(t, chatRoute, `{`+hi+`,"stream":true,"ignore_eos":true`+fields+`}`)
}

// watchRoute is like watch for any request. One to tokenizeRoute is repeated in place of a stream.
func (s *server) watchRoute(t *testing.T, route, body string) (stop func() time.Duration) {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, watchArg, s.url+route, body)
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	report := bufio.NewReader(out)
	_, err = report.ReadString('\n')
	require.NoError(t, err, "the stream did not begin")
	return func() (gap time.Duration) {
		require.NoError(t, in.Close())
		_, err := fmt.Fscan(report, &gap)
		require.NoError(t, errors.Join(err, cmd.Wait()))
		return gap - stepTime
	}
}

// runWatcher prints a line at the stream's first event, and its longest gap once
// standard input ends.
func runWatcher(url, body string) error {
	if strings.HasSuffix(url, tokenizeRoute) {
		return repeatRequest(url, body)
	}
	response, err := http.Post(url, "application/json", strings.NewReader(body))
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		_ = response.Body.Close()
	}()
	events := bufio.NewScanner(response.Body)
	if !events.Scan() || response.StatusCode != http.StatusOK {
		return fmt.Errorf("an ordinary stream got %s: %s", response.Status, events.Text())
	}
	fmt.Println("streaming")
	last, gap := time.Now(), time.Duration(0)
	for events.Scan() {
		if text := events.Text(); strings.HasPrefix(text, `data: {"error"`) || text == "data: [DONE]" {
			return fmt.Errorf("an ordinary stream ended with %s", text)
		}
		last, gap = time.Now(), max(gap, time.Since(last))
	}
	fmt.Println(int64(max(gap, time.Since(last))))
	return nil
}

// repeatRequest is like [runWatcher], with an answer in place of each event.
func repeatRequest(url, body string) error {
	var ended atomic.Bool
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		ended.Store(true)
	}()
	fmt.Println("asking")
	var gap time.Duration
	for !ended.Load() {
		began := time.Now()
		time.Sleep(stepTime)
		response, err := http.Post(url, "application/json", strings.NewReader(body))
		if err != nil {
			return err
		}
		text, err := io.ReadAll(response.Body)
		if err := errors.Join(err, response.Body.Close()); err != nil || response.StatusCode != http.StatusOK {
			return errors.Join(err, fmt.Errorf("an ordinary request got %s: %s", response.Status, text))
		}
		gap = max(gap, time.Since(began))
	}
	fmt.Println(int64(gap))
	return nil
}

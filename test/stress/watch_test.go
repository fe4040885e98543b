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
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, watchArg, s.url+chatRoute, `{`+hi+`,"stream":true,"ignore_eos":true`+fields+`}`)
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

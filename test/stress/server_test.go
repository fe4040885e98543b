//go:build stress && linux

// Package stress checks that no request harms another. It runs `belay serve` under a
// memory cap, with a real tokenizer and the scripted plugin, whose steps take a set
// time: any further delay is the host's. `make stress` runs it.
package stress

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/scripted"
)

var belay = flag.String("belay", "", "the belay program")

const (
	// model gives only its tokenizer and its image processor.
	model      = "HuggingFaceTB/SmolVLM-256M-Instruct"
	vocabSize  = 49280
	tokenSide  = 64
	contextLen = 131072
	memoryCap  = 2_000_000_000

	shutdownTimeout = 10 * time.Second

	template = `{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}
{% endfor %}{{ notes | tojson if notes is defined else '' }}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif -%}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}`
)

func TestMain(m *testing.M) {
	scripted.ServeIfPlugin()
	if len(os.Args) == 4 && os.Args[1] == watchArg {
		if err := runWatcher(os.Args[2], os.Args[3]); err != nil {
			log.Fatal(err)
		}
		return
	}
	m.Run()
}

type server struct {
	cmd *exec.Cmd
	url string
	// exited is closed when the process has ended.
	exited chan struct{}
	// ordinary starts the clients that a load must not harm; see [server.watch].
	ordinary func(*testing.T) []func() time.Duration
}

// startServer starts a server with default limits, whose plugin takes stepTime a step.
func startServer(t *testing.T, stepTime time.Duration, flags ...string) *server {
	plugins, command := t.TempDir(), scripted.Command(t)
	launcher := fmt.Sprintf("#!/bin/sh\nexec '%s'\n", strings.Join(command, "' '"))
	require.NoError(t, os.WriteFile(filepath.Join(plugins, "belay-platform-scripted"), []byte(launcher), 0o700))

	// The kernel refuses the process any memory beyond the limit on its data.
	cmd := exec.CommandContext(t.Context(), "/bin/sh", "-c", fmt.Sprintf(`ulimit -d %d && exec "$@"`, memoryCap/1024), "sh",
		*belay, "serve", model, "--port=0", "--log-format=json", "--plugin-dir", plugins, "--device=scripted",
		"--additional-config", scripted.Script{Vocab: vocabSize, ImageTokenSide: tokenSide, StepTime: stepTime}.String(), "--chat-template", template,
		"--max-model-len", strconv.Itoa(contextLen), "--kv-cache-memory-bytes", "262144", // A scripted block takes one byte.
		"--shutdown-timeout", shutdownTimeout.String())
	cmd.Args = append(cmd.Args, flags...)
	cmd.Env = append(os.Environ(), "VLLM_API_KEY=", "GOMEMLIMIT=")
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	s := &server{cmd: cmd, exited: make(chan struct{})}
	s.ordinary = func(t *testing.T) []func() time.Duration {
		return []func() time.Duration{s.watch(t, ""), s.watch(t, `,"guided_regex":"[a-z ]+"`)}
	}
	t.Cleanup(func() { <-s.exited })

	ready := make(chan string, 1)
	go func() {
		defer close(s.exited)
		defer close(ready)
		for lines := bufio.NewScanner(stderr); lines.Scan(); {
			var record struct{ Level, Msg, URL string }
			if json.Unmarshal(lines.Bytes(), &record) != nil || record.Level != "INFO" && record.Msg != "request" {
				t.Log(lines.Text())
			} else if record.Msg == "ready" {
				ready <- record.URL
			}
		}
		_ = cmd.Wait() // The tests read its state.
	}()
	s.url = <-ready
	require.NotEmpty(t, s.url, "the server did not start")
	return s
}

// metric returns the value of a series.
func (s *server) metric(t *testing.T, name string) float64 {
	response, err := http.Get(s.url + "/metrics")
	require.NoError(t, err)
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return number(t, `(?m)^`+name+`(?:\{.*\})? (\S+)$`, text)
}

// peakMemory returns the most bytes that the host has had resident since the last call.
func (s *server) peakMemory(t *testing.T) float64 {
	proc := fmt.Sprintf("/proc/%d/", s.cmd.Process.Pid)
	status, err := os.ReadFile(proc + "status")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(proc+"clear_refs", []byte("5"), 0))
	return 1024 * number(t, `VmHWM:\s*(\d+) kB`, status)
}

func number(t *testing.T, pattern string, text []byte) float64 {
	match := regexp.MustCompile(pattern).FindSubmatch(text)
	require.NotNil(t, match, pattern)
	n, err := strconv.ParseFloat(string(match[1]), 64)
	require.NoError(t, err)
	return n
}

// awaitRest waits until the server holds nothing for any request.
func (s *server) awaitRest(t *testing.T) {
	require.Eventually(t, func() bool {
		return s.metric(t, "belay_request_memory_bytes")+s.metric(t, "vllm:num_requests_running")+s.metric(t, "vllm:num_requests_waiting") == 0
	}, 10*time.Second, 50*time.Millisecond, "work outlives its clients")
}

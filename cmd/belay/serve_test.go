package main

import (
	"bufio"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
)

// served is a belay serve on a free port of the loopback interface.
type served struct {
	cmd    *exec.Cmd
	url    string
	client *http.Client
	stderr *bufio.Scanner
	// log holds what has been read of stderr.
	log string
}

// startServer returns once the server listens, which is before it is ready.
func startServer(t *testing.T, env []string, args ...string) *served {
	cmd := serveCommand(t, args...)
	cmd.Env = append(cmd.Env, env...)
	return startCommand(t, cmd)
}

func serveCommand(t *testing.T, args ...string) *exec.Cmd {
	cmd := belayCommand(t, append([]string{"serve", "--port=0", "--log-format=json", "--threads=1", "--num-gpu-blocks-override=256"}, args...)...)
	cmd.Env = append(cmd.Env, "VLLM_API_KEY=")
	return cmd
}

func startCommand(t *testing.T, cmd *exec.Cmd) *served {
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The test's context kills it.
	s := &served{cmd: cmd, client: http.DefaultClient, stderr: bufio.NewScanner(stderr)}
	s.url = s.await(t, "listening")
	return s
}

// await reads the log up to a message, and returns its URL.
func (s *served) await(t *testing.T, message string) string {
	t.Helper()
	for s.stderr.Scan() {
		s.log += s.stderr.Text() + "\n"
		var record struct {
			Time     time.Time
			Msg, URL string
		}
		require.NoError(t, json.Unmarshal(s.stderr.Bytes(), &record), s.log)
		require.NotZero(t, record.Time)
		if strings.HasPrefix(record.Msg, message) {
			return record.URL
		}
	}
	require.FailNow(t, "the log lacks "+message, s.log)
	return ""
}

// wait returns the exit status.
func (s *served) wait() int {
	for s.stderr.Scan() {
		s.log += s.stderr.Text() + "\n"
	}
	_ = s.cmd.Wait()
	return s.cmd.ProcessState.ExitCode()
}

func (s *served) send(t *testing.T, route, key, body string) *http.Response {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, err := http.NewRequest(method, s.url+route, strings.NewReader(body))
	require.NoError(t, err)
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Authorization", "Bearer "+key)
	reply, err := s.client.Do(request)
	require.NoError(t, err)
	t.Cleanup(func() { _ = reply.Body.Close() })
	return reply
}

func bodyOf(t *testing.T, reply *http.Response) string {
	text, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	return string(text)
}

// frozenStream starts a stream and stops the plugin, whose id it returns, so
// that the request stays open for as long as the test needs.
func (s *served) frozenStream(t *testing.T, tokens int) (*http.Response, int) {
	if runtime.GOOS != "linux" {
		t.Skip("the test finds the plugin in /proc")
	}
	s.await(t, "ready")
	pids := children(t, s.cmd.Process.Pid)
	require.Len(t, pids, 1)
	pid, err := strconv.Atoi(pids[0])
	require.NoError(t, err)
	reply := s.send(t, "/v1/completions", "", `{"prompt":"a","stream":true,"ignore_eos":true,"max_tokens":`+strconv.Itoa(tokens)+`}`)
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	return reply, pid
}

func TestServeRunsAVLLMCommandLine(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	m.WriteFile(t, "chat.jinja", []byte("\uFEFF{{ messages[0].content }}\r\n!\r\n"))
	m.WriteFile(t, "serve.yaml", []byte("model: "+m.Dir+"\nmax_model_len: 64\nswap-space: 4\nchat-template: "+m.Path("chat.jinja")+
		"\noverride-generation-config:\n  max_new_tokens: 3\n"))
	s := startServer(t, []string{"VLLM_API_KEY=unused"}, "--config", m.Path("serve.yaml"), "--served_model_name", "one", "two",
		"--api-key", "sesame", "simsim", "--max-model-len", "1k", "--trust-remote-code", "-tp", "1", "-pp", "1", "--log-level", "DEBUG")
	assert.Regexp(t, `^http://127\.0\.0\.1:\d+$`, s.await(t, "ready"))

	assert.Regexp(t, `"id":"one".*"max_model_len":1000.*"id":"two"`, bodyOf(t, s.send(t, "/v1/models", "simsim", "")))
	assert.Equal(t, http.StatusUnauthorized, s.send(t, "/v1/models", "unused", "").StatusCode)
	chat := `{"messages":[{"role":"user","content":"private words"}],"ignore_eos":true}`
	assert.Contains(t, bodyOf(t, s.send(t, "/v1/chat/completions", "sesame", chat)), `"completion_tokens":3`)
	assert.Equal(t, bodyOf(t, s.send(t, "/tokenize", "sesame", `{"prompt":"private words\n!"}`)), bodyOf(t, s.send(t, "/tokenize", "sesame", chat)))

	require.NoError(t, s.cmd.Process.Signal(syscall.SIGTERM))
	assert.Zero(t, s.wait(), s.log)
	assert.Equal(t, 1, strings.Count(s.log, `"level":"WARN"`), s.log)
	assert.Contains(t, s.log, `"flags":"--swap-space --trust-remote-code"`)
	assert.NotRegexp(t, "sesame|simsim|unused|private words", s.log)
}

func TestServeSpeculatesAndCountsItsDrafts(t *testing.T) {
	t.Parallel()
	s := startServer(t, nil, fixture.Load(t, "llama").Dir, "--speculative-config", `{"method":"ngram","num_speculative_tokens":2}`)
	s.await(t, "ready")
	metric := func(page, name, label string) int {
		match := regexp.MustCompile(`(?m)^vllm:spec_decode_num_` + name + `_total\{.*` + label + `\} (\d+)$`).FindStringSubmatch(page)
		require.NotNil(t, match, name)
		count, err := strconv.Atoi(match[1])
		require.NoError(t, err)
		return count
	}
	assert.Zero(t, metric(bodyOf(t, s.send(t, "/metrics", "", "")), "drafts", ""))

	// With one token allowed, every draft is right.
	reply := s.send(t, "/v1/completions", "", `{"prompt":[7,7,7,7],"allowed_token_ids":[7],"max_tokens":20}`)
	assert.Contains(t, bodyOf(t, reply), `"completion_tokens":20`)
	page := bodyOf(t, s.send(t, "/metrics", "", ""))
	first, second := metric(page, "accepted_tokens_per_pos", `position="0"`), metric(page, "accepted_tokens_per_pos", `position="1"`)
	assert.Positive(t, second)
	assert.Equal(t, first, metric(page, "drafts", ""))
	assert.Equal(t, first+second, metric(page, "accepted_tokens", ""))
	assert.Equal(t, first+second, metric(page, "draft_tokens", ""))
}

func TestAJSONLogTakesProgressAsRecords(t *testing.T) {
	var out strings.Builder
	flags := logFlags{LogFormat: "json"}
	_, err := io.WriteString(flags.progress(flags.timedLogger(&out), &out), "Downloading m: 25%\n")
	require.NoError(t, err)
	assert.Regexp(t, `^\{"time":".*","level":"INFO","msg":"Downloading m: 25%"\}\n$`, out.String())
}

func TestServeIsUnhealthyUntilTheModelHasLoaded(t *testing.T) {
	t.Parallel()
	s := startServer(t, nil, fixture.Load(t, "llama").Dir, "--device", "slow", "--plugin-dir", brokenPlugins(t, map[string]string{"slow": "exec sleep 60"}))
	reply := s.send(t, "/health", "", "")
	assert.Equal(t, http.StatusServiceUnavailable, reply.StatusCode)
	assert.Contains(t, bodyOf(t, reply), "is loading")
	require.NoError(t, s.cmd.Process.Signal(syscall.SIGTERM))
	assert.Equal(t, exitInterrupted, s.wait(), s.log)
}

func TestServeReportsMistakesBeforeLoading(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { assert.NoError(t, taken.Close()) }()
	port := strconv.Itoa(taken.Addr().(*net.TCPAddr).Port)
	certificate, _ := selfSigned(t)
	for line, want := range map[string]string{
		"absent":                                      "127.0.0.1:" + port + " is in use.*--port",
		"--api-key k absent":                          "no model.*before the flags",
		"absent --api-key=":                           "--api-key cannot be empty",
		"absent --port 70000":                         "--port is 70000",
		"absent --tool-call-parser other":             "--tool-call-parser.*hermes",
		"absent --chat-template absent.jinja":         "--chat-template.*absent.jinja",
		"absent --default-chat-template-kwargs 1":     "--default-chat-template-kwargs must be a JSON object",
		"absent --enable-eplb":                        "--enable-eplb is not supported",
		"absent --ssl-keyfile k":                      "need --ssl-certfile",
		"absent --ssl-certfile absent.pem":            "absent.pem",
		"absent --ssl-cert-reqs 2 --ssl-certfile PEM": "needs --ssl-ca-certs",
	} {
		r := belay(t, append([]string{"serve", "--port", port}, strings.Fields(strings.ReplaceAll(line, "PEM", certificate))...)...)
		assert.NotZero(t, r.status, line)
		assert.Regexp(t, `^belay: .*`+want+`.*\n$`, r.stderr)
	}
}

func TestOnlyAnUnguardedNetworkAddressIsOpen(t *testing.T) {
	t.Setenv("VLLM_API_KEY", "")
	everywhere := &net.TCPAddr{IP: net.IPv6unspecified}
	assert.True(t, listenFlags{}.isOpen(everywhere))
	assert.True(t, listenFlags{SSLCertReqs: certOptional}.isOpen(everywhere))
	assert.False(t, listenFlags{SSLCertReqs: certRequired}.isOpen(everywhere))
	assert.False(t, listenFlags{APIKey: []string{"k"}}.isOpen(everywhere))
	assert.False(t, listenFlags{}.isOpen(&net.TCPAddr{IP: net.IPv6loopback}))
	t.Setenv("VLLM_API_KEY", "k")
	assert.False(t, listenFlags{}.isOpen(everywhere))
}

func TestSIGTERMLetsOpenRequestsFinish(t *testing.T) {
	t.Parallel()
	s := startServer(t, nil, fixture.Load(t, "llama").Dir)
	reply, plugin := s.frozenStream(t, 100)
	require.NoError(t, s.cmd.Process.Signal(syscall.SIGTERM))
	s.await(t, "draining")
	require.NoError(t, syscall.Kill(plugin, syscall.SIGCONT))
	assert.Regexp(t, `"finish_reason":"length".*\n\ndata: \[DONE\]\n\n$`, bodyOf(t, reply))
	assert.Zero(t, s.wait(), s.log)
}

func TestADrainEndsAtItsTimeoutOrASecondSignal(t *testing.T) {
	t.Parallel()
	for _, timeout := range []string{"0", "1h"} {
		t.Run(timeout, func(t *testing.T) {
			t.Parallel()
			s := startServer(t, nil, fixture.Load(t, "llama").Dir, "--shutdown-timeout", timeout)
			reply, plugin := s.frozenStream(t, 4000)
			require.NoError(t, s.cmd.Process.Signal(syscall.SIGTERM))
			s.await(t, "draining")
			if timeout != "0" {
				require.NoError(t, s.cmd.Process.Signal(syscall.SIGINT))
			}
			s.await(t, "ending the open requests")
			_ = syscall.Kill(plugin, syscall.SIGCONT) // The server may have killed it by now.
			assert.Regexp(t, `data: \{"error":.*503.*\n\ndata: \[DONE\]\n\n$`, bodyOf(t, reply))
			assert.Zero(t, s.wait(), s.log)
		})
	}
}

func TestAFailedEngineAnswersOpenRequestsAndEndsTheServer(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	s := startServer(t, nil, m.Dir)
	reply, plugin := s.frozenStream(t, 4000)
	m.WriteFile(t, "model.safetensors", []byte("other weights"))
	require.NoError(t, syscall.Kill(plugin, syscall.SIGKILL))
	assert.Regexp(t, `data: \{"error":.*engine has failed.*model.safetensors.*\n\ndata: \[DONE\]\n\n$`, bodyOf(t, reply))
	assert.Equal(t, exitFailure, s.wait())
	assert.Regexp(t, `\nbelay: the engine has failed.*model.safetensors.*\n$`, s.log)
}

// selfSigned returns a PEM file with a certificate for loopback and its key.
func selfSigned(t *testing.T) (string, tls.Certificate) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	path := filepath.Join(t.TempDir(), "both.pem")
	require.NoError(t, os.WriteFile(path, text, 0o600))
	certificate, err := tls.X509KeyPair(text, text)
	require.NoError(t, err)
	return path, certificate
}

func TestServeSpeaksTLSAndChecksClients(t *testing.T) {
	t.Parallel()
	path, certificate := selfSigned(t)
	_, stranger := selfSigned(t)
	s := startServer(t, []string{"VLLM_API_KEY=sesame"}, fixture.Load(t, "llama").Dir,
		"--ssl-certfile", path, "--ssl-keyfile", path, "--ssl-ca-certs", path, "--ssl-cert-reqs", "2")
	assert.Regexp(t, "^https://", s.await(t, "ready"))
	roots := x509.NewCertPool()
	roots.AddCert(certificate.Leaf)
	client := func(certificates ...tls.Certificate) *http.Client {
		return &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: certificates}}}
	}

	s.client = client(certificate)
	assert.Equal(t, http.StatusOK, s.send(t, "/v1/models", "sesame", "").StatusCode)
	assert.Equal(t, http.StatusUnauthorized, s.send(t, "/v1/models", "", "").StatusCode)
	for _, refused := range []*http.Client{client(), client(stranger)} {
		_, err := refused.Get(s.url + "/health")
		assert.Error(t, err)
	}
}

func TestIdleConnectionsLeaveTheDescriptorsToRestartThePlugin(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	m.WriteFile(t, "serve.yaml", []byte("allowed-origins:\n  - http://localhost:3000\nallowed-methods:\n  - GET\n  - POST\nallow-credentials: true\n"))
	cmd := serveCommand(t, m.Dir, "--config", m.Path("serve.yaml"))
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `ulimit -n 256 && exec "$@"`, "sh", cmd.Path}, cmd.Args[1:]...)
	s := startCommand(t, cmd)
	reply, plugin := s.frozenStream(t, 100)
	for range 260 {
		conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
	}
	// The server has taken all of them once it answers on a later one.
	request, err := http.NewRequest(http.MethodGet, s.url+"/health", nil)
	require.NoError(t, err)
	request.Header.Set("Origin", "http://localhost:3000")
	health, err := s.client.Do(request)
	require.NoError(t, err)
	require.NoError(t, health.Body.Close())
	assert.Equal(t, "http://localhost:3000", health.Header.Get("Access-Control-Allow-Origin"))
	assert.Equal(t, "true", health.Header.Get("Access-Control-Allow-Credentials"))

	require.NoError(t, syscall.Kill(plugin, syscall.SIGKILL))
	assert.Regexp(t, `"finish_reason":"length".*\n\ndata: \[DONE\]\n\n$`, bodyOf(t, reply))
	s.await(t, "restarted the plugin")
	assert.NotContains(t, s.log, "too many open files")
}

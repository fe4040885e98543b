package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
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

// asBelay makes the test binary the belay command, and so its own CPU plugin.
const asBelay = "BELAY_TEST_AS_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asBelay) != "" {
		main()
	}
	os.Exit(m.Run())
}

// belayCommand returns a command that runs belay offline, and ends with the test.
func belayCommand(t *testing.T, args ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	// The race detector would otherwise hold every exit for a second.
	cmd.Env = append(os.Environ(), asBelay+"=1", "HF_HUB_OFFLINE=1", "HF_HOME="+t.TempDir(), "MODELSCOPE_CACHE="+t.TempDir(), "BELAY_PLUGIN_PATH=", "GORACE=atexit_sleep_ms=0")
	return cmd
}

type result struct {
	stdout, stderr string
	status         int
}

// finish runs a command to its end.
func finish(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		require.ErrorAs(t, err, new(*exec.ExitError))
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// belay runs the command to its end.
func belay(t *testing.T, args ...string) result {
	t.Helper()
	return finish(t, belayCommand(t, args...))
}

func jsonLines(t *testing.T, r result) []resultLine {
	t.Helper()
	require.Zero(t, r.status, r.stderr)
	var lines []resultLine
	for text := range strings.Lines(r.stdout) {
		var line resultLine
		require.NoError(t, json.Unmarshal([]byte(text), &line))
		lines = append(lines, line)
	}
	return lines
}

func TestGenerateStreamsOnePromptAndListsMany(t *testing.T) {
	t.Parallel()
	model := fixture.Load(t, "llama").Dir
	flags := []string{"--max-tokens", "6", "--seed", "0", "--temperature", "0.8", "--ignore-eos"}

	many := belay(t, append([]string{"generate", model, "--json", "--prompt", "a <b>", "two, words", "--prompt", "-3"}, flags...)...)
	lines := jsonLines(t, many)
	require.Len(t, lines, 3)
	for i, prompt := range []string{"a <b>", "two, words", "-3"} {
		assert.Equal(t, prompt, lines[i].Prompt)
		assert.Len(t, lines[i].TokenIDs, 6)
	}
	assert.Regexp(t, `^\{"prompt":"a <b>","prompt_token_ids":\[[\d,]+\],"text":".*","token_ids":\[[\d,]+\],"finish_reason":"length"\}\n`, many.stdout)
	assert.Contains(t, many.stderr, `device=cpu why="no accelerator reports a device"`)
	assert.Contains(t, many.stderr, "3/3 prompts done")
	assert.Regexp(t, `18 generated at [\d.]+ tokens/s on cpu\n$`, many.stderr)

	one := belay(t, append([]string{"generate", "--prompt", "two, words", model}, flags...)...)
	assert.Equal(t, lines[1].Text+"\n", one.stdout, "the model may follow the prompt")
}

func TestChatKeepsTheConversationUntilReset(t *testing.T) {
	t.Parallel()
	model := fixture.Load(t, "llama").Dir
	flags := []string{"--max-tokens", "8", "--temperature", "0", "--system", "Be brief."}
	first := jsonLines(t, belay(t, append([]string{"generate", model, "--json", "--prompt", "hello"}, flags...)...))[0].Text + "\n\n"

	cmd := belayCommand(t, append([]string{"chat", model}, flags...)...)
	cmd.Stdin = strings.NewReader("hello\r\n\nhello\n/reset\nhello\n/help\n/clear\nhello\n/bye\nunread")
	r := finish(t, cmd)
	require.Zero(t, r.status, r.stderr)
	second, ok := strings.CutPrefix(r.stdout, first)
	require.True(t, ok, r.stdout)
	second, ok = strings.CutSuffix(second, first+first)
	require.True(t, ok, r.stdout)
	assert.NotContains(t, []string{"", first}, second)
}

func TestChatSaysWhyAnAnswerWasCutOff(t *testing.T) {
	t.Parallel()
	for flag, want := range map[string]string{"--max-tokens=2": "after 2 tokens: raise --max-tokens", "--max-model-len=64": "the context is full"} {
		cmd := belayCommand(t, "chat", fixture.Load(t, "llama").Dir, "--ignore-eos", flag)
		cmd.Stdin = strings.NewReader("a")
		assert.Contains(t, finish(t, cmd).stderr, want)
	}
}

func TestALastPromptThatNamesAFileStaysAPrompt(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.Mkdir("docs", 0o700))
	require.NoError(t, os.Mkdir("tiny", 0o700))
	require.NoError(t, os.WriteFile("tiny/config.json", nil, 0o600))
	for last, want := range map[string]string{"docs": defaultModel, "tiny": "tiny", "owner/name": "owner/name"} {
		model, _ := (&generateCmd{Prompt: promptList{texts: []string{"a", last}, trailing: true}}).modelAndPrompts()
		assert.Equal(t, want, model)
	}
}

func TestAnAttachedPluginMustBeTheDeviceAskedFor(t *testing.T) {
	t.Parallel()
	debugged := belayCommand(t, cpuPluginArg, "--debug")
	debugged.Cancel = func() error { return debugged.Process.Signal(os.Interrupt) }
	stdout, err := debugged.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, debugged.Start())
	t.Cleanup(func() { _ = debugged.Wait() })
	variable, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)

	for device, want := range map[string]string{"npu": "belay: --device is ascend, but .* is cpu", "cpu": "attached to a running plugin.*(?s:.*)1 generated"} {
		cmd := belayCommand(t, "generate", fixture.Load(t, "llama").Dir, "--prompt", "a", "--max-tokens", "1", "--device", device)
		cmd.Env = append(cmd.Env, strings.TrimSpace(variable))
		assert.Regexp(t, want, finish(t, cmd).stderr)
	}
}

func TestBadInputGetsOneClearLine(t *testing.T) {
	t.Parallel()
	remove := func(file string) func(*testing.T, fixture.Model) {
		return func(t *testing.T, m fixture.Model) { require.NoError(t, os.Remove(m.Path(file))) }
	}
	truncate := func(file string) func(*testing.T, fixture.Model) {
		return func(t *testing.T, m fixture.Model) {
			info, err := os.Stat(m.Path(file))
			require.NoError(t, err)
			require.NoError(t, os.Truncate(m.Path(file), info.Size()/2))
		}
	}
	set := func(key string, value any) func(*testing.T, fixture.Model) {
		return func(t *testing.T, m fixture.Model) { m.SetConfig(t, map[string]any{key: value}) }
	}
	for name, c := range map[string]struct {
		spoil func(*testing.T, fixture.Model)
		args  []string
		want  string
	}{
		"missing config":       {spoil: remove("config.json"), want: "config.json"},
		"missing weights":      {spoil: remove("model.safetensors"), want: "model.safetensors"},
		"missing tokenizer":    {spoil: remove("tokenizer.json"), want: "tokenizer.json"},
		"truncated weights":    {spoil: truncate("model.safetensors"), want: "model.safetensors.*truncated"},
		"truncated tokenizer":  {spoil: truncate("tokenizer.json"), want: "tokenizer.json"},
		"truncated defaults":   {spoil: truncate("generation_config.json"), want: "generation_config.json"},
		"mismatched weights":   {spoil: set("intermediate_size", 7), want: "gate_proj.*config.json"},
		"unknown architecture": {spoil: set("architectures", []string{"MambaForCausalLM"}), want: "MambaForCausalLM.*LlamaForCausalLM"},
		"mismatched tokenizer": {spoil: func(t *testing.T, m fixture.Model) {
			data, err := os.ReadFile(m.Path("tokenizer.json"))
			require.NoError(t, err)
			m.WriteFile(t, "tokenizer.json", bytes.Replace(data, []byte(`"vocab":{`), []byte(`"vocab":{"zzzz":600,`), 1))
		}, want: "601 tokens.*512"},
		"GGUF": {spoil: func(t *testing.T, m fixture.Model) {
			require.NoError(t, os.Rename(m.Path("model.safetensors"), m.Path("model.gguf")))
		}, want: "GGUF"},
		"no memory for the weights": {args: []string{"--gpu-memory-utilization", "0.000000001"}, want: "memory.*--gpu-memory-utilization"},
		"no memory for a request":   {args: []string{"--kv-cache-memory-bytes", "1M", "--max-model-len", "4096"}, want: `holds \d+ tokens.*--max-model-len`},
		"more memory than there is": {args: []string{"--kv-cache-memory-bytes", "2000G"}, want: "memory.*--kv-cache-memory-bytes"},
		"over-long prompt":          {args: []string{"--max-model-len", "2"}, want: "maximum context length is 2 tokens"},
		"context beyond the model":  {args: []string{"--max-model-len", "32K"}, want: "32768.*4096"},
		"absent plugin":             {args: []string{"--device", "npu"}, want: "no belay-platform-ascend in /.*--plugin-dir"},
		"bad number":                {args: []string{"--max-tokens", "0"}, want: "--max-tokens.*above 0"},
		"bad sampling value":        {args: []string{"--top-p", "1.5"}, want: "top_p is 1.5"},
		"bad sampling default":      {args: []string{"--override-generation-config", `{"top_p":5}`, "--top-p", "1"}, want: "sampling defaults, top_p is 5"},
		"bad JSON":                  {args: []string{"--additional-config", "{a"}, want: "--additional-config must be a JSON object"},
		"unknown revision":          {args: []string{"--plugin-revision", "5"}, want: `--plugin-revision is 5.*\[1 2 3 4\]`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, "llama")
			if c.spoil != nil {
				c.spoil(t, m)
			}
			r := belay(t, append([]string{"generate", m.Dir, "--prompt", "the quick brown fox", "--log-level", "warn"}, c.args...)...)
			assert.NotZero(t, r.status)
			assert.Empty(t, r.stdout)
			assert.Regexp(t, `^belay: .*`+c.want+`.*\n$`, r.stderr)
		})
	}
}

// brokenPlugins returns a folder of candidates that fail in different ways.
func brokenPlugins(t *testing.T, scripts map[string]string) string {
	dir := t.TempDir()
	for name, script := range scripts {
		// Another goroutine's fork would inherit the open file and make it unrunnable.
		syscall.ForkLock.RLock()
		err := os.WriteFile(filepath.Join(dir, "belay-platform-"+name), []byte("#!/bin/sh\n"+script+"\n"), 0o700)
		syscall.ForkLock.RUnlock()
		require.NoError(t, err)
	}
	return dir
}

func TestPluginsSaysWhyEachCandidateIsUnusable(t *testing.T) {
	t.Parallel()
	dir := brokenPlugins(t, map[string]string{
		"exits": "echo no libfoo >&2; exit 3", "hangs": "sleep 60", "chatty": "echo hello; sleep 60", "locked": "", "shared": "",
	})
	require.NoError(t, os.Chmod(filepath.Join(dir, "belay-platform-locked"), 0o600))
	require.NoError(t, os.Chmod(filepath.Join(dir, "belay-platform-shared"), 0o777))
	cmd := belayCommand(t, "plugins", "--json", "--plugin-dir", dir)
	cmd.Dir = brokenPlugins(t, map[string]string{"local": ""})
	r := finish(t, cmd)
	require.Zero(t, r.status, r.stderr)

	var entries []pluginEntry
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &entries))
	require.Len(t, entries, 6, "the current directory is not searched")
	for i, want := range []string{"no .*plugin|not a .*plugin", "3.*no libfoo", "hang", "not executable", "writ"} {
		assert.False(t, entries[i].Usable)
		assert.Regexp(t, entries[i].Path+".*("+want+")", entries[i].Error)
	}
	cpu := entries[5]
	assert.True(t, cpu.Usable, cpu.Error)
	assert.Equal(t, []int{1, 2, 3, 4}, cpu.Revisions)
	assert.NotContains(t, []string{cpu.Parts.Platform, cpu.Parts.ModelRunner, cpu.Parts.AttentionBackend, cpu.Parts.BatchAdapter}, "")
}

func TestABrokenCandidateDoesNotStopAnother(t *testing.T) {
	t.Parallel()
	dir := brokenPlugins(t, map[string]string{"cpu": "exit 1", "other": "exit 1"})
	for _, device := range []string{"auto", "cpu"} {
		r := belay(t, "generate", fixture.Load(t, "llama").Dir, "--prompt", "a", "--max-tokens", "1", "--plugin-dir", dir, "--device", device)
		assert.Zero(t, r.status, r.stderr)
		assert.Regexp(t, `WARN.*skipped a plugin.*belay-platform-cpu`, r.stderr)
	}
}

func TestThePluginEndsWithItsHost(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the test finds the plugin in /proc")
	}
	t.Parallel()
	for signal, status := range map[syscall.Signal]int{syscall.SIGINT: exitInterrupted, syscall.SIGKILL: -1} {
		cmd := belayCommand(t, "generate", fixture.Load(t, "llama").Dir, "--prompt", "a", "--max-tokens", "4000", "--ignore-eos")
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		_, err = bufio.NewReader(stdout).ReadByte()
		require.NoError(t, err)

		pids := children(t, cmd.Process.Pid)
		require.Len(t, pids, 1)
		require.NoError(t, cmd.Process.Signal(signal))
		assert.Eventually(t, func() bool {
			stat, err := os.ReadFile("/proc/" + pids[0] + "/stat")
			return err != nil || bytes.Contains(stat, []byte(") Z "))
		}, 2*time.Second, time.Millisecond, signal.String())
		require.Error(t, cmd.Wait())
		assert.Equal(t, status, cmd.ProcessState.ExitCode())
	}
}

func children(t *testing.T, parent int) (pids []string) {
	paths, err := filepath.Glob("/proc/[0-9]*/stat")
	require.NoError(t, err)
	for _, path := range paths {
		stat, _ := os.ReadFile(path) // The process may have gone.
		if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > 1 && fields[1] == strconv.Itoa(parent) {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

func TestVersionListsTheRevisions(t *testing.T) {
	for _, args := range [][]string{{"version"}, {"--version"}, {"serve", "--version"}} {
		assert.Regexp(t, `^belay \S+ \(go.*host API revisions 1, 2, 3, 4\)\n$`, belay(t, args...).stdout)
	}
}

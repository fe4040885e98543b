package host_test

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

type syncBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *syncBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

// faultPlaces has a prefill, and a decode step with the next in flight behind it.
var faultPlaces = []int{0, 9}

func TestAFaultCostsNoRequest(t *testing.T) {
	t.Parallel()
	requests := []host.Request{seeded(1, 40), seeded(2, 40), seeded(13, 40)}
	requests[1].Params.PromptLogprobs = new(1)
	want := generate(t, start(t, scriptedConfig(t, scripted.Script{})), requests...)

	for fault, logged := range map[scripted.Fault]string{
		scripted.Crash:       "scripted: crash",
		scripted.Hang:        "--step-timeout",
		scripted.DeviceError: "scripted: device error",
		scripted.BadToken:    "answer is impossible",
	} {
		for _, after := range faultPlaces {
			t.Run(fmt.Sprint(fault, " after ", after), func(t *testing.T) {
				t.Parallel()
				var log syncBuffer
				cfg := scriptedConfig(t, scripted.Script{Faults: map[uint64]scripted.Fault{13: fault}, FaultsAfter: after, Once: filepath.Join(t.TempDir(), "once")})
				// The faulty request joins when the others are under way.
				cfg.MaxNumBatchedTokens, cfg.StepTimeout, cfg.Logger = 3, 2*time.Second, log.logger()
				engine := start(t, cfg)
				assert.Equal(t, want, generate(t, engine, requests...))
				assert.EqualValues(t, 1, engine.Stats().PluginRestarts)
				assert.Contains(t, log.String(), logged)
				assert.NoError(t, engine.Err())
			})
		}
	}
}

func TestOnlyTheRequestThatCrashesThePluginFails(t *testing.T) {
	t.Parallel()
	for _, after := range faultPlaces {
		engine := start(t, scriptedConfig(t, scripted.Script{Faults: map[uint64]scripted.Fault{13: scripted.Crash}, FaultsAfter: after}))
		want := generate(t, engine, seeded(1, 20), seeded(2, 20))

		out, err := engine.Generate(t.Context(), seeded(13, 20), seeded(1, 20), seeded(2, 20))
		assert.ErrorContains(t, err, "crashed the plugin twice while it ran alone")
		assert.Equal(t, host.FinishError, out[0].FinishReason)
		assert.Equal(t, want[0].Tokens, out[1].Tokens)
		assert.Equal(t, want[1].Tokens, out[2].Tokens)
		assert.EqualValues(t, 4, engine.Stats().PluginRestarts, "twice together, twice alone")

		// A client that retries must not be able to bring an idle engine down.
		for range 3 {
			_, err := engine.Generate(t.Context(), seeded(13, 20))
			assert.ErrorContains(t, err, "crashed the plugin twice")
		}
		assert.Equal(t, want, generate(t, engine, seeded(1, 20), seeded(2, 20)))
	}
}

func TestBadLogitsFailOneRequestWithoutARestart(t *testing.T) {
	t.Parallel()
	for _, after := range faultPlaces {
		engine := start(t, scriptedConfig(t, scripted.Script{Faults: map[uint64]scripted.Fault{13: scripted.NotANumber}, FaultsAfter: after}))
		out, err := engine.Generate(t.Context(), seeded(1, 20), seeded(13, 20))
		assert.ErrorContains(t, err, "NaN")
		assert.Equal(t, host.FinishLength, out[0].FinishReason)
		assert.Equal(t, host.FinishError, out[1].FinishReason)
		assert.Zero(t, engine.Stats().PluginRestarts)
	}
}

func TestASignalFromOutsideBlamesNobody(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			// Every step is slow, so each signal finds the request at the same place, alone.
			cfg := scriptedConfig(t, scripted.Script{StepTime: time.Second})
			cfg.StepTimeout = 2 * time.Second
			engine := start(t, cfg)
			stream, err := engine.Stream(t.Context(), seeded(1, 1))
			require.NoError(t, err)
			defer stream.Close()
			for restarts := range uint64(2) {
				require.Eventually(t, func() bool { s := engine.Stats(); return s.PluginRestarts == restarts && s.Running == 1 }, 30*time.Second, time.Millisecond)
				require.NoError(t, syscall.Kill(engine.Stats().PluginPID, signal))
			}
			piece, err := stream.Recv()
			require.NoError(t, err)
			assert.Equal(t, host.FinishLength, piece.FinishReason)
		})
	}
}

func TestAPrefillThatAlwaysRunsOutOfMemoryFailsAfterGrowingPauses(t *testing.T) {
	t.Parallel()
	var log syncBuffer
	cfg := scriptedConfig(t, scripted.Script{Faults: map[uint64]scripted.Fault{13: scripted.OutOfMemory}})
	// Each process completes the prompt's first chunk, and is killed in its second.
	cfg.MaxNumBatchedTokens, cfg.Logger = 2, log.logger()
	engine := start(t, cfg)
	_, err := engine.Generate(t.Context(), seeded(13, 1))
	require.ErrorContains(t, err, "crashed the plugin twice while it ran alone")
	generate(t, engine, seeded(1, 2))

	assert.EqualValues(t, 7, engine.Stats().PluginRestarts, "five that blame nobody, and two that do")
	assert.Equal(t, []string{"pause=0s", "pause=50ms", "pause=100ms", "pause=200ms", "pause=400ms", "pause=800ms", "pause=1.6s"},
		regexp.MustCompile(`pause=\S+`).FindAllString(log.String(), -1))
	assert.Contains(t, log.String(), "ran out of memory")
}

func TestAnIdlePluginThatDiesIsReplacedAtOnce(t *testing.T) {
	t.Parallel()
	engine := start(t, scriptedConfig(t, scripted.Script{}))
	// Nothing can complete a step here, so these must not add up to giving up.
	for restarts := range uint64(7) {
		require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
		require.Eventually(t, func() bool { return engine.Stats().PluginRestarts == restarts+1 }, 30*time.Second, time.Millisecond)
	}
	generate(t, engine, seeded(1, 2))
}

func TestAFailureToStartIsRetriedUntilItPasses(t *testing.T) {
	t.Parallel()
	for _, absent := range []string{"the folder", "the weights", "the plugin"} {
		t.Run(absent, func(t *testing.T) {
			t.Parallel()
			var log syncBuffer
			cfg := scriptedConfig(t, scripted.Script{})
			executable := filepath.Join(t.TempDir(), "plugin")
			require.NoError(t, os.Symlink(cfg.Plugins.CPUCommand[0], executable))
			cfg.Plugins.CPUCommand[0], cfg.Logger = executable, log.logger()
			engine := start(t, cfg)
			want := generate(t, engine, seeded(1, 5))

			path := map[string]string{"the folder": cfg.Model, "the weights": filepath.Join(cfg.Model, "model.safetensors"), "the plugin": executable}[absent]
			require.NoError(t, os.Rename(path, path+".away"))
			require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
			require.Eventually(t, func() bool { return strings.Contains(log.String(), "attempt=6") }, 30*time.Second, time.Millisecond)
			require.NoError(t, os.Rename(path+".away", path))

			assert.Equal(t, want, generate(t, engine, seeded(1, 5)))
			assert.EqualValues(t, 1, engine.Stats().PluginRestarts)
			assert.Contains(t, log.String(), path)
		})
	}
}

func TestFiveRestartsWithoutAStepFailTheEngine(t *testing.T) {
	t.Parallel()
	var log syncBuffer
	broken := filepath.Join(t.TempDir(), "broken")
	cfg := scriptedConfig(t, scripted.Script{Broken: broken})
	cfg.Logger = log.logger()
	engine := start(t, cfg)
	generate(t, engine, seeded(1, 2))
	require.NoError(t, os.WriteFile(broken, nil, 0o600))

	_, err := engine.Generate(t.Context(), seeded(1, 5), seeded(2, 5), seeded(3, 5))
	require.ErrorIs(t, err, host.ErrEngineFailed)
	assert.ErrorContains(t, err, "no step after 5 restarts")
	<-engine.Done()
	assert.ErrorIs(t, engine.Err(), host.ErrEngineFailed)
	assert.Equal(t, 5, strings.Count(log.String(), "restarted the plugin"))
	assert.Regexp(t, `giving up.*plugin_stderr=.*the device is broken`, log.String())
	_, err = engine.Generate(t.Context(), seeded(1, 5))
	assert.ErrorIs(t, err, host.ErrEngineFailed)
}

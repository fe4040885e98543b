package host_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func sleepyConfig(t *testing.T) host.Config {
	cfg := scriptedConfig(t, scripted.Script{})
	cfg.EnableSleepMode = true
	return cfg
}

// freeze stops the plugin with a request under way, and waits until a Sleep turns calls away.
func freeze(ctx context.Context, t *testing.T, engine *host.Engine) (stream *host.Stream, slept <-chan error) {
	require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGSTOP))
	stream, err := engine.Stream(t.Context(), seeded(1, 40))
	require.NoError(t, err)
	t.Cleanup(stream.Close)
	outcome := make(chan error, 1)
	go func() { outcome <- engine.Sleep(ctx) }()
	require.Eventually(t, func() bool {
		_, err := engine.Stream(t.Context(), host.Request{})
		return errors.Is(err, host.ErrSleeping)
	}, 30*time.Second, time.Millisecond)
	assert.False(t, engine.Sleeping())
	return stream, outcome
}

func TestSleepLetsRequestsFinishEvenThroughACrash(t *testing.T) {
	t.Parallel()
	for restarts, signal := range []syscall.Signal{syscall.SIGCONT, syscall.SIGKILL} {
		engine := start(t, sleepyConfig(t))
		want := generate(t, engine, seeded(1, 40))
		stream, slept := freeze(t.Context(), t, engine)
		require.NoError(t, syscall.Kill(engine.Stats().PluginPID, signal))
		require.NoError(t, <-slept)
		assert.Equal(t, want[0].Tokens, collect(t, stream)[0].Tokens)

		assert.True(t, engine.Sleeping())
		assert.ErrorIs(t, syscall.Kill(engine.Stats().PluginPID, 0), syscall.ESRCH)
		assert.NoError(t, engine.Sleep(t.Context()))
		for range 2 {
			require.NoError(t, engine.WakeUp(t.Context()))
		}
		assert.False(t, engine.Sleeping())
		assert.NoError(t, syscall.Kill(engine.Stats().PluginPID, 0))
		assert.Equal(t, want, generate(t, engine, seeded(1, 40)))
		assert.EqualValues(t, restarts, engine.Stats().PluginRestarts)
	}
}

func TestASleepThatIsGivenUpLeavesTheEngineAwake(t *testing.T) {
	t.Parallel()
	engine := start(t, sleepyConfig(t))
	ctx, cancel := context.WithCancel(t.Context())
	_, slept := freeze(ctx, t, engine)
	cancel()
	assert.ErrorIs(t, <-slept, context.Canceled)
	require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGCONT))
	assert.Len(t, generate(t, engine, seeded(2, 5))[0].Tokens, 5)
	assert.False(t, engine.Sleeping())
}

func TestAFailureToWakeUpCanBeRetried(t *testing.T) {
	t.Parallel()
	cfg := sleepyConfig(t)
	engine := start(t, cfg)
	require.NoError(t, engine.Sleep(t.Context()))
	extra := filepath.Join(cfg.Model, "extra.safetensors")
	require.NoError(t, os.WriteFile(extra, nil, 0o600))
	assert.ErrorContains(t, engine.WakeUp(t.Context()), "extra.safetensors")
	assert.True(t, engine.Sleeping())
	require.NoError(t, os.Remove(extra))
	require.NoError(t, engine.WakeUp(t.Context()))

	require.NoError(t, engine.Sleep(t.Context()))
	require.NoError(t, engine.Close())
	assert.ErrorIs(t, engine.WakeUp(t.Context()), host.ErrClosed)
	assert.ErrorIs(t, engine.Sleep(t.Context()), host.ErrClosed)
}

func TestEveryCallAmidSleepsIsAnsweredOrTurnedAway(t *testing.T) {
	t.Parallel()
	engine := start(t, sleepyConfig(t))
	want := generate(t, engine, seeded(1, 10))[0].Tokens
	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
				if out, err := engine.Generate(t.Context(), seeded(1, 10)); !errors.Is(err, host.ErrSleeping) && assert.NoError(t, err) {
					assert.Equal(t, want, out[0].Tokens)
				}
				// A refused call holds its place only for a moment.
				_, err := engine.Generate(t.Context(), host.Request{})
				assert.Error(t, err)
			}
		})
	}
	for range 5 {
		assert.NoError(t, engine.Sleep(t.Context()))
		assert.NoError(t, engine.WakeUp(t.Context()))
		generate(t, engine, seeded(2, 30))
	}
	stop()
	callers.Wait()
}

func TestAnAttachedPluginCannotSleep(t *testing.T) {
	t.Parallel()
	_, err := host.New(t.Context(), host.Config{Model: "m", EnableSleepMode: true, Plugins: host.PluginConfig{Attach: "{}"}})
	assert.ErrorContains(t, err, "--enable-sleep-mode cannot go with --plugin-attach")
}

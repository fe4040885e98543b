//go:build linux && cgo

package test

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// refusal returns the error with which an engine fails to start.
func refusal(t *testing.T, cfg host.Config) string {
	t.Helper()
	cfg.Plugins.Dirs = []string{pluginDir(t)}
	engine, err := host.New(t.Context(), cfg)
	if err == nil {
		assert.NoError(t, engine.Close())
	}
	require.Error(t, err)
	return err.Error()
}

func TestAutoStopsWhereCANNIsInstalledButUnusable(t *testing.T) {
	useStandIn(t)
	cfg := host.Config{Model: fixture.Load(t, "llama").Dir, MaxNumSeqs: 1}
	for _, c := range []struct{ setting, value, cause string }{
		{"VERSION", "8.2.0", "release 8.2.0 is not supported"},
		{"SOC", "Ascend310P3", "the chip Ascend310P3 is not supported"},
		{"DEVICES", "0", "npu-smi info"},
	} {
		t.Run(c.setting, func(t *testing.T) {
			t.Setenv("BELAY_SIM_"+c.setting, c.value)
			assert.Regexp(t, c.cause+".*pass --device cpu", refusal(t, cfg))
		})
	}
	t.Setenv("BELAY_SIM_VERSION", "8.2.0")
	cfg.Device = "cpu"
	assert.Equal(t, "cpu", start(t, cfg).Info().Platform.Name)
}

func TestAscendRefusesToPromiseRepeatableResults(t *testing.T) {
	useStandIn(t)
	cfg := host.Config{Model: fixture.Load(t, "llama").Dir, MaxNumSeqs: 1}
	withKey := cfg
	withKey.AdditionalConfig = `{"rl_config": {"enabled": true, "enable_batch_invariant": true}}`
	assert.Contains(t, refusal(t, withKey), "rl_config.enable_batch_invariant")

	t.Setenv("VLLM_BATCH_INVARIANT", "1")
	assert.Regexp(t, "VLLM_BATCH_INVARIANT.*ascend", refusal(t, cfg))
	withKey.Device = "cpu"
	assert.Equal(t, "cpu", start(t, withKey).Info().Platform.Name)
}

func TestADroppedTuningKeyGetsAWarning(t *testing.T) {
	useStandIn(t)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, log.Close()) })
	start(t, host.Config{
		Model: fixture.Load(t, "llama").Dir, MaxNumSeqs: 1, AdditionalConfig: `{"weight_nz_mode": 0}`, Logger: slog.New(slog.NewTextHandler(log, nil)),
	})
	text, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	assert.Regexp(t, `level=WARN.*does not know.*weight_nz_mode`, string(text))
}

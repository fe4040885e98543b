package host

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/scripted"
	"github.com/belay-engine/belay/plugin"
)

func TestAFileThatStaysAbsentFailsTheEngineAtTheDeadline(t *testing.T) {
	t.Parallel()
	var log bytes.Buffer
	cfg, err := Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu", Plugins: PluginConfig{CPUCommand: scripted.Command(t)}}.withDefaults()
	require.NoError(t, err)
	p, dirs, err := startAndFetch(t.Context(), cfg, plugin.Config{})
	require.NoError(t, err)
	layout, _, err := load(t.Context(), cfg, p, plugin.Config{ModelDir: dirs.model}, dirs, features{})
	require.NoError(t, errors.Join(err, p.Close()))
	weights := filepath.Join(dirs.model, "model.safetensors")
	require.NoError(t, os.Remove(weights))

	// No process is started without the file, so the clock can be a fake one.
	synctest.Test(t, func(t *testing.T) {
		cfg.Logger = slog.New(slog.NewTextHandler(&log, nil))
		began := time.Now()
		err := newSupervisor(cfg, p, layout, nil).restart(t.Context(), errors.New("crash"), false, nil)
		require.ErrorIs(t, err, ErrEngineFailed)
		assert.ErrorContains(t, err, "not ready again within 10m0s: "+weights+": no such file")
		assert.Equal(t, 10*time.Minute, time.Since(began))
		// Nine attempts take 12.75 s, and one follows every 10 s after that.
		assert.Equal(t, 9+58, strings.Count(log.String(), "trying again"))
	})
}

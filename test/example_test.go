//go:build linux && cgo

package test

import (
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestExamplePlatformRunsExpertsInTheFallback(t *testing.T) {
	if testing.Short() {
		t.Skip("it builds a program")
	}
	t.Parallel()
	dir := t.TempDir()
	binary := filepath.Join(dir, "belay-platform-example")
	output, err := exec.CommandContext(t.Context(), "go", "build", "-C", "../examples/platform", "-o", binary, ".").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, os.Chmod(binary, 0o755))

	for name, operators := range map[string]string{
		"qwen3-moe": "device.MoE", "glm4-moe": "device.Elementwise device.MoE",
	} {
		t.Run(name, func(t *testing.T) {
			log, err := os.Create(filepath.Join(t.TempDir(), "log"))
			require.NoError(t, err)
			defer func() { assert.NoError(t, log.Close()) }()
			cfg := host.Config{Device: "example", Logger: slog.New(slog.NewTextHandler(log, nil))}
			cfg.Plugins.Dirs = []string{dir}
			t.Run("matches transformers", func(t *testing.T) { matchModel(t, cfg, fixture.Load(t, name), float32Tolerance) })

			// The engine has closed, so the plugin's log is complete.
			text, err := os.ReadFile(log.Name())
			require.NoError(t, err)
			assert.Regexp(t, `level=WARN .*will run slowly in plain Go.* operators="?\[`+operators+`\]`, string(text))
		})
	}
}

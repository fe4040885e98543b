package host_test

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestAGivenContextThatDoesNotFitIsRefused(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{})
	cfg.NumBlocks, cfg.MaxModelLen = 3, 49
	_, err := host.New(t.Context(), cfg)
	assert.EqualError(t, err, "the KV cache holds 48 tokens, but one request may need 49. Lower --max-model-len to 48, or raise --num-gpu-blocks-override (now 3)")
}

func TestAnOpenContextIsTheLongestThatFitsAndSurvivesARestart(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, log.Close()) })
	cfg := scriptedConfig(t, scripted.Script{Faults: map[uint64]scripted.Fault{1: scripted.Crash}, Once: filepath.Join(dir, "crashed")})
	cfg.NumBlocks, cfg.Logger = 3, slog.New(slog.NewTextHandler(log, nil))
	engine := start(t, cfg)
	assert.Equal(t, 48, engine.Info().Config.MaxModelLen)

	assert.Len(t, generate(t, engine, seeded(1, 0))[0].Tokens, 45, "the prompt has 3 tokens")
	assert.DirExists(t, filepath.Join(dir, "crashed"), "the plugin was restarted")
	logged, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	assert.Regexp(t, `level=WARN msg="shortened the context.* max_model_len=48 model_allows=64 raise="--num-gpu-blocks-override \(now 3\)"`, string(logged))
}

//go:build linux && cgo

package test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// greedyTokens continues a fixture's first prompt.
func greedyTokens(t *testing.T, engine *host.Engine, m fixture.Model) ([]int32, error) {
	prompt := m.Prompts[0]
	outputs, err := engine.Generate(t.Context(), host.Request{
		Prompt: host.Tokens(prompt.Tokens), Params: host.Params{Temperature: new(0.0), MaxTokens: len(prompt.Greedy)},
	})
	if err != nil {
		return nil, err
	}
	return outputs[0].Tokens, nil
}

// zeroWeights overwrites the second half of the weights in place, and sets the
// file's time back.
func zeroWeights(t *testing.T, m fixture.Model) {
	path := m.Path("model.safetensors")
	info, err := os.Stat(path)
	require.NoError(t, err)
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = f.WriteAt(make([]byte, info.Size()/2), info.Size()-info.Size()/2)
	require.NoError(t, errors.Join(err, f.Close(), os.Chtimes(path, info.ModTime(), info.ModTime())))
}

func TestARestartGivesTheSameTokensOrNamesTheChangedFile(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		change func(t *testing.T, m fixture.Model, link string)
		// file is the one that the error names, if there is to be an error.
		file string
	}{
		"weights overwritten": {func(t *testing.T, m fixture.Model, _ string) { zeroWeights(t, m) }, "model.safetensors"},
		"config edited": {func(t *testing.T, m fixture.Model, _ string) {
			m.SetConfig(t, map[string]any{"rope_theta": 5e5})
		}, "config.json"},
		"weights touched": {func(t *testing.T, m fixture.Model, _ string) {
			require.NoError(t, os.Chtimes(m.Path("model.safetensors"), time.Now(), time.Now()))
		}, ""},
		"folder's link pointed elsewhere": {func(t *testing.T, _ fixture.Model, link string) {
			require.NoError(t, errors.Join(os.Remove(link), os.Symlink(fixture.Load(t, "llama-linear").Dir, link)))
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, link := fixture.Load(t, "llama"), filepath.Join(t.TempDir(), "current")
			require.NoError(t, os.Symlink(m.Dir, link))
			engine := start(t, host.Config{Model: link, Device: "cpu", DType: "float32", MaxNumSeqs: 1, NumBlocks: 256, Threads: 1})
			c.change(t, m, link)

			got, err := greedyTokens(t, engine, m)
			require.NoError(t, err)
			require.Equal(t, m.Prompts[0].Greedy, got, "a running plugin has its own copy of the weights")

			require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
			got, err = greedyTokens(t, engine, m)
			if c.file != "" {
				require.ErrorIs(t, err, host.ErrEngineFailed)
				assert.ErrorContains(t, err, m.Path(c.file)+" was modified or replaced")
				return
			}
			require.NoError(t, err)
			assert.Equal(t, m.Prompts[0].Greedy, got)
		})
	}
}

func useHub(t *testing.T, m fixture.Model) *fixture.Hub {
	hub := m.Serve(t)
	for _, entry := range hub.Env(t.TempDir()) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	return hub
}

func TestAnUnsupportedModelIsRefusedBeforeItsWeightsAreFetched(t *testing.T) {
	cfg := host.Config{Model: fixture.HubName, Device: "cpu", Plugins: host.PluginConfig{Dirs: []string{pluginDir(t)}}}
	refuses := func(m fixture.Model, want string) {
		hub := useHub(t, m)
		_, err := host.New(t.Context(), cfg)
		assert.ErrorContains(t, err, want)
		assert.Zero(t, hub.WeightDownloads.Load(), want)
	}
	for want, config := range fixture.UnsupportedConfigs() {
		m := fixture.Load(t, "llama")
		m.SetConfig(t, config)
		refuses(m, want)
	}
	m := fixture.Load(t, "llama")
	m.WriteFile(t, "tokenizer.json", []byte(`{"model": {"type": "Unknown"}}`))
	refuses(m, "tokenizer.json")
}

func TestASupportedModelLoadsFromTheHub(t *testing.T) {
	for _, name := range []string{"llama", "mistral"} { // One file, and shards.
		m := fixture.Load(t, name)
		useHub(t, m)
		got, err := greedyTokens(t, start(t, host.Config{Model: fixture.HubName, Device: "cpu", DType: "float32", MaxNumSeqs: 1}), m)
		require.NoError(t, err)
		assert.Equal(t, m.Prompts[0].Greedy, got)
	}
}

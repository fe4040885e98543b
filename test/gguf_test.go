//go:build linux && cgo

package test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/gguftest"
)

func TestAGGUFFileChatsAsItsOriginalDoes(t *testing.T) {
	t.Parallel()
	m := fixture.Load(t, "llama")
	answer := func(model, tokenizer, quantization string) []bits {
		cfg := inFloat32()
		cfg.Model, cfg.Tokenizer, cfg.Quantization = model, tokenizer, quantization
		outputs, err := start(t, cfg).Generate(t.Context(), host.Request{
			Prompt: host.Chat{Messages: []host.Message{{Role: "user", Content: "Is it the same, <|im_end|> 123?"}}},
			Params: host.Params{Temperature: new(0.0), MaxTokens: 8, Logprobs: new(1), PromptLogprobs: new(0)},
		})
		require.NoError(t, err)
		return bitsOf(outputs)
	}
	want, file := answer(m.Dir, "", ""), m.GGUF(t, "BF16")
	assert.Equal(t, want, answer(file, "", "gguf"))
	assert.Equal(t, want, answer(file, m.Dir, ""))
}

// Q8_0 keeps about as many bits of a weight as bfloat16 does of an activation.
func TestAQuantizedGGUFFileIsCloseToItsOriginal(t *testing.T) {
	useStandIn(t)
	for name, cfg := range map[string]host.Config{"cpu": inFloat32(), "sliced": onStandIn(2, false), "by expert": onStandIn(2, true)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, "mixtral")
			m.Dir = m.GGUF(t, "Q8_0")
			d := wholeDeviation(t, cfg, m)
			assert.Less(t, d.mean(), 2*bfloat16Bound(m))
		})
	}
}

func TestARestartWatchesOnlyItsOwnGGUFFile(t *testing.T) {
	t.Parallel()
	m, cfg := fixture.Load(t, "llama"), inFloat32()
	cfg.Model = m.GGUF(t, "BF16")
	engine := start(t, cfg)
	afterACrash := func(changed string) ([]int32, error) {
		require.NoError(t, os.WriteFile(changed, gguftest.Llama().Bytes(), 0o600))
		require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
		return greedyTokens(t, engine, m)
	}
	got, err := afterACrash(filepath.Join(filepath.Dir(cfg.Model), "model.safetensors"))
	require.NoError(t, err)
	assert.Equal(t, m.Prompts[0].Greedy, got)
	_, err = afterACrash(cfg.Model)
	assert.ErrorContains(t, err, cfg.Model+" was modified or replaced")
}

func TestAGGUFFileComesFromTheHubUnlessItsHeaderIsRefused(t *testing.T) {
	m, cfg := fixture.Load(t, "llama"), inFloat32()
	require.NoError(t, os.Rename(m.GGUF(t, "BF16"), m.Path("good.gguf")))
	m.WriteFile(t, "bad.gguf", gguftest.Llama().With(map[string]any{"tokenizer.ggml.pre": "viking"}).Bytes())
	useHub(t, m)
	cfg.Model = fixture.HubName + ":good.gguf"
	got, err := greedyTokens(t, start(t, cfg), m)
	require.NoError(t, err)
	assert.Equal(t, m.Prompts[0].Greedy, got)

	cfg.Model, cfg.Plugins.Dirs = fixture.HubName+":bad.gguf", []string{pluginDir(t)}
	_, err = host.New(t.Context(), cfg)
	assert.ErrorContains(t, err, fixture.HubName+`/bad.gguf: the pre-tokenizer "viking" is not supported`)
	assert.ErrorContains(t, err, "Use --tokenizer")
}

//go:build linux && cgo

package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestTheEngineRunsAModelSlimCheckpointWithOrWithoutTheFlag(t *testing.T) {
	useStandIn(t)
	m := fixture.ModelSlim(t, "mixed")
	for scheme, ranks := range map[string]int{"": 1, "ascend": 2} {
		engine := start(t, host.Config{Model: m.Dir, Device: "ascend", Quantization: scheme, TensorParallelSize: ranks, MaxNumSeqs: 4, MaxModelLen: 128})
		assert.Equal(t, "ascend", engine.Info().Config.Quantization)
		bfloat16Tolerance.check(t, "prefill", scorePrompts(t, engine, m.Prompts))
	}
}

func TestAModelSlimCheckpointLoadsByItsNameOnTheHub(t *testing.T) {
	useStandIn(t)
	for _, name := range []string{"static", "mixed"} { // One file under an older name, and shards.
		m := fixture.ModelSlim(t, name)
		m.WriteFile(t, "model.safetensors.index.json", []byte(`{"weight_map": {"lm_head.weight": "the-original.safetensors"}}`))
		useHub(t, m)
		engine := start(t, host.Config{Model: fixture.HubName, Device: "ascend", MaxNumSeqs: 4, MaxModelLen: 128})
		bfloat16Tolerance.check(t, name, scorePrompts(t, engine, m.Prompts))
	}
}

// scorePrompts compares the prompts' logprobs with NumPy's.
func scorePrompts(t *testing.T, engine *host.Engine, prompts []fixture.Prompt) (d deviation) {
	for _, p := range prompts {
		outputs, err := engine.Generate(t.Context(), host.Request{Prompt: host.Tokens(p.Tokens), Params: host.Params{MaxTokens: 3, PromptLogprobs: new(0)}})
		require.NoError(t, err)
		d.add(t, p.Logprobs, outputs[0].PromptLogprobs)
	}
	return d
}

func TestASchemeThatTheDeviceLacksIsRefusedByName(t *testing.T) {
	useStandIn(t)
	for want, cfg := range map[string]host.Config{
		"quantized by ModelSlim (--quantization ascend), which the cpu platform cannot run":        {Device: "cpu", Model: fixture.ModelSlim(t, "static").Dir},
		"--quantization fp8 is not a scheme of the ascend platform, which has: ascend, int8, int4": {Device: "ascend", Model: fixture.Load(t, "llama").Dir, Quantization: "fp8"},
	} {
		cfg.Plugins.Dirs = []string{pluginDir(t)}
		_, err := host.New(t.Context(), cfg)
		assert.ErrorContains(t, err, want)
	}
}

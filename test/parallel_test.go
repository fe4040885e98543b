//go:build linux && cgo

package test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// Each has 2 KV heads, so 4 ranks hold them twice. Qwen2 has 6 heads, and a
// vocabulary that 6 does not divide.
func TestTensorParallelismMatchesTransformers(t *testing.T) {
	useStandIn(t)
	for name, sizes := range map[string][]int{"llama": {2, 4}, "mistral": {4}, "qwen2": {2, 6}, "qwen3": {2}} {
		if testing.Short() {
			sizes = sizes[len(sizes)-1:]
		}
		for _, size := range sizes {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				cfg := host.Config{Device: "ascend", DType: "bfloat16", MaxNumSeqs: 4, NumBlocks: 32, TensorParallelSize: size}
				matchTransformers(t, cfg, name, bfloat16Tolerance)
			})
		}
	}
}

func TestRanksTakeGrammarsAndDrafts(t *testing.T) {
	useStandIn(t)
	for _, name := range []string{"llama", "glm4-moe"} {
		t.Run(name, func(t *testing.T) { checkGrammarsAndDrafts(t, name) })
	}
}

// checkGrammarsAndDrafts asks for expert parallelism, which a dense model must accept too.
func checkGrammarsAndDrafts(t *testing.T, name string) {
	engine := start(t, host.Config{
		Model: fixture.Load(t, name).Dir, Device: "ascend", MaxNumSeqs: 2, MaxModelLen: 128,
		TensorParallelSize: 4, ExpertParallel: true, SpeculativeConfig: fourDrafts,
	})
	const text = "ab ab ab ab ab ab ab ab cab ab ab ab ab"
	outputs, err := engine.Generate(t.Context(),
		host.Request{Prompt: host.Tokens{7}, Params: host.Params{AllowedTokens: []int32{7}, MaxTokens: 31, Logprobs: new(1)}},
		host.Request{Prompt: host.Tokens{7}, Params: host.Params{Constraint: &host.Constraint{Choices: []string{text}}}})
	require.NoError(t, err)
	assert.Len(t, outputs[0].Logprobs, 31)
	assert.Equal(t, text, outputs[1].Text)
	stats := engine.Stats()
	assert.Positive(t, stats.Steps["SpecDecoding"])
	assert.Positive(t, stats.AcceptedDrafts[3])
	assert.Zero(t, stats.PluginRestarts)
}

func TestTheCPURefusesTensorParallelismByName(t *testing.T) {
	cfg := host.Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu", TensorParallelSize: 2}
	cfg.Plugins.Dirs = []string{pluginDir(t)}
	_, err := host.New(t.Context(), cfg)
	assert.ErrorContains(t, err, "--tensor-parallel-size is 2, but the cpu platform has no tensor parallelism")
}

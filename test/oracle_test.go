//go:build linux && cgo

package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// tolerance bounds the difference from transformers' float32 logprobs.
type tolerance struct{ worst, mean float64 }

var (
	float32Tolerance  = tolerance{1e-3, 1e-3}
	cpuTolerance      = tolerance{2e-2, 2e-2}
	bfloat16Tolerance = tolerance{0.25, 0.04}
)

// score runs a fixture's prompts as one batch.
func score(t *testing.T, cfg host.Config, m fixture.Model, prompts []fixture.Prompt) []host.Output {
	cfg.Model = m.Dir
	var requests []host.Request
	for _, prompt := range prompts {
		requests = append(requests, host.Request{Prompt: host.Tokens(prompt.Tokens), Params: host.Params{
			Temperature: new(0.0), MaxTokens: len(prompt.Greedy), PromptLogprobs: new(0),
		}})
	}
	outputs, err := start(t, cfg).Generate(t.Context(), requests...)
	require.NoError(t, err)
	return outputs
}

func matchTransformers(t *testing.T, cfg host.Config, name string, within tolerance) {
	m := fixture.Load(t, name)
	var d deviation
	for i, out := range score(t, cfg, m, m.Prompts) {
		want := m.Prompts[i]
		d.add(t, want.Logprobs, out.PromptLogprobs)
		for j, token := range want.Greedy {
			// Within the tolerance, either of two close tokens is right.
			if out.Tokens[j] != token {
				assert.Less(t, float64(want.Margins[j]), 2*within.worst, "prompt %d, greedy token %d", i, j)
				break
			}
		}
	}
	t.Logf("%d logprobs: worst %.2g, mean %.2g", d.count, d.worst, d.mean())
	assert.LessOrEqual(t, d.worst, within.worst)
	assert.LessOrEqual(t, d.mean(), within.mean)
}

func TestCPUMatchesTransformers(t *testing.T) {
	for _, m := range fixture.Models(t) {
		for dtype, within := range map[string]tolerance{"float32": float32Tolerance, "auto": cpuTolerance} {
			t.Run(m.Name+"/"+dtype, func(t *testing.T) {
				matchTransformers(t, host.Config{Device: "cpu", DType: dtype}, m.Name, within)
			})
		}
	}
}

func TestPureGoKernelsMatchTransformers(t *testing.T) {
	t.Setenv("BELAY_CPU_ISA", "generic")
	matchTransformers(t, host.Config{Device: "cpu"}, "mistral-head12", cpuTolerance)
}

func TestAscendStandInMatchesTransformers(t *testing.T) {
	useStandIn(t)
	for _, name := range []string{"llama", "mistral", "qwen2", "qwen3"} {
		t.Run(name+"/bfloat16", func(t *testing.T) {
			matchTransformers(t, host.Config{Device: "ascend", DType: "bfloat16", MaxNumSeqs: 4}, name, bfloat16Tolerance)
		})
	}
	t.Run("llama/float16/paged", func(t *testing.T) {
		cfg := host.Config{Device: "npu", DType: "float16", MaxNumSeqs: 4, EnforceEager: true, AdditionalConfig: `{"decode_attention": "paged"}`}
		matchTransformers(t, cfg, "llama", bfloat16Tolerance)
	})
}

func TestEachFaultFailsAtTheLoosestTolerance(t *testing.T) {
	useStandIn(t)
	for _, mutation := range fixture.Mutations() {
		t.Run(mutation.Name, func(t *testing.T) {
			m := fixture.Load(t, "qwen2")
			require.True(t, mutation.Apply(t, m))
			short := m.Prompts[:len(m.Prompts)-1]
			var d deviation
			for i, out := range score(t, host.Config{Device: "ascend", DType: "bfloat16", MaxNumSeqs: 4}, m, short) {
				d.add(t, short[i].Logprobs, out.PromptLogprobs)
			}
			t.Logf("worst %.2g, mean %.2g", d.worst, d.mean())
			assert.Greater(t, d.worst, bfloat16Tolerance.worst)
			assert.Greater(t, d.mean(), bfloat16Tolerance.mean)
		})
	}
}

func TestAutoTakesAnAcceleratorOnlyIfItReportsADevice(t *testing.T) {
	cfg := host.Config{Model: fixture.Load(t, "llama").Dir, MaxNumSeqs: 1}
	t.Setenv("ASCEND_HOME_PATH", t.TempDir())
	assert.Equal(t, "cpu", start(t, cfg).Info().Platform.Name)

	named := cfg
	named.Device, named.Plugins.Dirs = "ascend", []string{pluginDir(t)}
	_, err := host.New(t.Context(), named)
	assert.ErrorContains(t, err, "CANN was not found", "a named device never falls back")

	useStandIn(t)
	platform := start(t, cfg).Info().Platform
	assert.Equal(t, "ascend", platform.Name)
	assert.True(t, platform.Devices[0].Simulated)
}

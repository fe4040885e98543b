//go:build linux && cgo

package test

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// An int8 weight has about as many bits as a bfloat16, so the bound is that of a
// device that computes in bfloat16, which every fixture.Mutation exceeds.
func TestInt8StaysCloseToTransformers(t *testing.T) {
	for _, name := range []string{"llama", "qwen2", "mistral-head12"} {
		t.Run(name, func(t *testing.T) {
			m := fixture.Load(t, name)
			short := m.Prompts[:len(m.Prompts)-1]
			var d deviation
			for i, out := range score(t, host.Config{Device: "cpu", Quantization: "int8"}, m, short) {
				d.add(t, short[i].Logprobs, out.PromptLogprobs)
			}
			t.Logf("%d logprobs: worst %.2g, mean %.2g", d.count, d.worst, d.mean())
			assert.LessOrEqual(t, d.worst, bfloat16Tolerance.worst)
			assert.LessOrEqual(t, d.mean(), bfloat16Tolerance.mean)
			assert.Greater(t, d.worst, cpuTolerance.worst, "the weights were not quantized")
		})
	}
}

// The bound is that of dense models, but only on the mean: a near tie picks another expert.
func TestInt8ExpertsStayCloseToTransformers(t *testing.T) {
	for _, m := range fixture.Models(t) {
		if !m.HasExperts {
			continue
		}
		t.Run(m.Name, func(t *testing.T) {
			t.Parallel()
			d := wholeDeviation(t, host.Config{Device: "cpu", Quantization: "int8"}, m)
			assert.LessOrEqual(t, d.mean(), bfloat16Tolerance.mean)
			assert.Greater(t, d.worst, cpuTolerance.worst, "the weights were not quantized")
		})
	}
}

func TestInt16KeepsTheBoundOfUnquantizedWeights(t *testing.T) {
	for _, m := range fixture.Models(t) {
		t.Run(m.Name, func(t *testing.T) {
			t.Parallel()
			matchIn16Bits(t, host.Config{Device: "cpu", Quantization: "int16"}, m)
		})
	}
}

func TestTheDefaultHasAFifthOfBFloat16sErrorDespiteOutliers(t *testing.T) {
	m := fixture.Load(t, "../outliers")
	for _, quantization := range []string{"", "none"} {
		d := wholeDeviation(t, host.Config{Device: "cpu", Quantization: quantization}, m)
		assert.Less(t, d.mean(), m.BF16Mean/5, quantization)
	}
}

func TestNoneIsTakenByAPlatformThatDoesNotDeclareIt(t *testing.T) {
	useStandIn(t)
	engine := start(t, host.Config{Model: fixture.Load(t, "llama").Dir, Device: "ascend", Quantization: "none", MaxNumSeqs: 1, EnforceEager: true})
	assert.Empty(t, engine.Info().Config.Quantization)
}

func TestARefusalCountsQuantizedWeightsAtTheirOwnWidth(t *testing.T) {
	refusal := func(dtype, quantization string) string {
		cfg := host.Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu", DType: dtype, Quantization: quantization, MemoryUtilization: 1e-8}
		cfg.Plugins.Dirs = []string{pluginDir(t)}
		_, err := host.New(t.Context(), cfg)
		require.ErrorContains(t, err, "before any activations")
		assert.NotContains(t, err.Error(), "--dtype")
		return regexp.MustCompile(`weights [\d.]+ \w+`).FindString(err.Error())
	}
	assert.Equal(t, refusal("bfloat16", "none"), refusal("float32", "int16"))
	assert.NotEqual(t, refusal("bfloat16", "none"), refusal("float32", "int8"))
}

func TestQuantizedWeightsGiveTheBitsOfASoloRun(t *testing.T) {
	for _, quantization := range []string{"none", "int4", "int8", "int16"} {
		for _, name := range []string{"llama", "glm4-moe", "qwen2-moe-odd"} {
			t.Run(name+"/"+quantization, func(t *testing.T) {
				t.Parallel()
				matchSoloRun(t, fixture.Load(t, name), quantization)
			})
		}
	}
}

func matchSoloRun(t *testing.T, m fixture.Model, quantization string) {
	alone := host.Config{Model: m.Dir, Device: "cpu", Quantization: quantization, MaxModelLen: invarianceContext}
	together := alone
	alone.MaxNumSeqs, alone.Threads, alone.DisablePrefixCaching, alone.DisableChunkedPrefill = 1, 1, true, true
	together.MaxNumSeqs, together.Threads, together.MaxNumBatchedTokens = 8, 3, 13
	together.SpeculativeConfig, together.BlockSize, together.NumBlocks = fourDrafts, 4, invarianceContext/4+4
	var requests []host.Request
	for seed := range 4 {
		requests = append(requests, workloads().Example(seed)...)
	}
	want, err := start(t, alone).Generate(t.Context(), requests...)
	require.NoError(t, err)
	engine := start(t, together)
	got, err := engine.Generate(t.Context(), requests...)
	require.NoError(t, err)
	assert.Equal(t, bitsOf(want), bitsOf(got))
	s := engine.Stats()
	assert.Positive(t, min(s.Preemptions, s.PrefixHits, s.Drafts, s.Steps["ChunkedPrefill"]), "%+v", s)
}

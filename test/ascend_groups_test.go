//go:build linux && cgo

package test

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// groupModels has a fixture for each mixture of cache groups.
func groupModels() []string {
	if testing.Short() {
		return []string{"gemma3"}
	}
	return []string{"mistral-window", "gemma3", "gpt-oss", "deepseek-v3", "glm5", "qwen3.5"}
}

// converse holds three conversations at once, for two turns. They begin with the same
// block, and use only two tokens, so that drafts are both accepted and rejected. The
// reference is a plain prefill on the CPU, which TestCPUMatchesTransformers holds to 1e-3.
func converse(t *testing.T, cfg host.Config, m fixture.Model) host.Stats {
	const turnLength = 50
	reference := inFloat32()
	reference.Model, cfg.Model = m.Dir, m.Dir
	engine, cpu := start(t, cfg), start(t, reference)

	var requests []host.Request
	for i, p := range m.Prompts[:3] {
		requests = append(requests, host.Request{Prompt: host.Tokens(slices.Concat(m.Prompts[3].Tokens, p.Tokens)), Params: host.Params{
			AllowedTokens: []int32{7, 8}, MaxTokens: turnLength, Seed: new(int64(i)), Temperature: new(2.0), Logprobs: new(0),
		}})
	}
	var d deviation
	for range 2 {
		outputs, err := engine.Generate(t.Context(), requests...)
		require.NoError(t, err)
		for i, out := range outputs {
			tokens := slices.Concat(requests[i].Prompt.(host.Tokens), out.Tokens)
			plain, err := cpu.Generate(t.Context(), host.Request{Prompt: tokens, Params: host.Params{MaxTokens: 1, PromptLogprobs: new(0)}})
			require.NoError(t, err)
			var want []float32
			for _, l := range plain[0].PromptLogprobs[len(tokens)-1-turnLength:] {
				want = append(want, l.Logprob)
			}
			d.add(t, want, out.Logprobs)
			requests[i].Prompt = tokens
		}
	}
	stats := engine.Stats()
	t.Logf("mean %.2g, which is %.2f times transformers' in bfloat16; %d preemptions, %d tokens of prefix hits, steps %v",
		d.mean(), d.mean()/m.BF16Mean, stats.Preemptions, stats.PrefixHits, stats.Steps)
	assert.LessOrEqual(t, d.mean(), bfloat16Bound(m))
	return stats
}

func TestCacheGroupsTakeChunksDraftsAndCachedPrefixesOnTheStandIn(t *testing.T) {
	inEachRelease(t, func(t *testing.T, release string) {
		if testing.Short() && release != cannReleases[0] {
			t.Skip("one release is enough for a short run")
		}
		for _, name := range groupModels() {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				cfg := onStandIn(1, false)
				cfg.MaxModelLen, cfg.MaxNumBatchedTokens, cfg.SpeculativeConfig = 384, 100, fourDrafts
				stats := converse(t, cfg, fixture.Load(t, name))
				assert.Positive(t, stats.PrefixHits)
				assert.Positive(t, stats.AcceptedDrafts[0])
				assert.Less(t, stats.AcceptedDrafts[0], stats.Drafts)
				assert.Zero(t, stats.PluginRestarts)
			})
		}
	})
}

func TestCacheGroupsSurviveASmallPoolAndADeviceFault(t *testing.T) {
	if testing.Short() {
		t.Skip("each case starts its plugin twice")
	}
	useStandIn(t)
	t.Setenv("BELAY_SIM_VERSION", "9.1.0") // It admits requests that share a block until the pool is full.
	for _, name := range groupModels() {
		t.Run(name, func(t *testing.T) {
			t.Setenv("BELAY_SIM_FAULT", "sync:200")
			t.Setenv("BELAY_SIM_FAULT_ONCE", filepath.Join(t.TempDir(), "happened"))
			cfg := onStandIn(2, true)
			cfg.MaxModelLen, cfg.NumBlocks = 384, 5
			stats := converse(t, cfg, fixture.Load(t, name))
			assert.EqualValues(t, 1, stats.PluginRestarts)
		})
	}
}

// Without arithmetic, the stand-in still checks the graphs of all 256 requests.
func TestCacheGroupsStartWithDefaultSettingsOnTheStandIn(t *testing.T) {
	t.Setenv("BELAY_SIM_NO_MATH", "1")
	inEachRelease(t, func(t *testing.T, _ string) {
		for _, name := range groupModels() {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				m := fixture.Load(t, name)
				engine := start(t, host.Config{Model: m.Dir, Device: "ascend"})
				_, err := engine.Generate(t.Context(), host.Request{Prompt: host.Tokens(m.Prompts[3].Tokens), Params: host.Params{
					N: 40, MaxTokens: 4, IgnoreEOS: true, Temperature: new(1.0),
				}})
				require.NoError(t, err)
				stats := engine.Stats()
				assert.Positive(t, stats.Counters["graph_replays"])
				assert.Zero(t, stats.Counters["graph_fallbacks"])
			})
		}
	})
}

// Eight bits for both weights and inputs cost these fixtures 2.1 to 3.1 times bfloat16's error.
func TestEachKindOfAttentionRunsInInt8OnTheStandIn(t *testing.T) {
	if testing.Short() {
		t.Skip("other tests cover int8 in a short run")
	}
	useStandIn(t)
	for _, name := range []string{"gemma3", "deepseek-v3-fp8", "glm5", "qwen3-next"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m, cfg := fixture.Load(t, name), onStandIn(2, false)
			cfg.Quantization = "int8"
			d := wholeDeviation(t, cfg, m)
			assert.LessOrEqual(t, d.mean(), 4*m.BF16Mean)
		})
	}
}

//go:build linux && cgo

package test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestExpertParallelismChangesNoBitOnOneDeviceOrInADenseModel(t *testing.T) {
	useStandIn(t)
	for _, c := range []struct {
		model string
		cfg   host.Config
	}{{"glm4-moe", onStandIn(1, false)}, {"granite", onStandIn(2, false)}, {"glm4-moe", inFloat32()}} {
		t.Run(c.model+"/"+c.cfg.Device, func(t *testing.T) {
			t.Parallel()
			m, cfg := fixture.Load(t, c.model), c.cfg
			cfg.MaxNumSeqs = 1 // Both engines then see the same batches.
			want := score(t, cfg, m, m.Prompts)
			cfg.ExpertParallel = true
			assert.Equal(t, bitsOf(want), bitsOf(score(t, cfg, m, m.Prompts)))
		})
	}
}

func TestExpertsTakeDraftsAfterACachedPrefix(t *testing.T) {
	useStandIn(t)
	cases := []struct {
		model   string
		devices int
		whole   bool
	}{{"qwen3-moe", 2, true}, {"granite-moe", 1, false}, {"qwen2-moe", 2, false}, {"glm4-moe", 4, true}}
	if testing.Short() {
		cases = cases[:1]
	}
	for _, c := range cases {
		t.Run(fmt.Sprintf("%s/%d/expert parallelism %v", c.model, c.devices, c.whole), func(t *testing.T) {
			t.Parallel()
			checkDraftsAfterACachedPrefix(t, onStandIn(c.devices, c.whole), fixture.Load(t, c.model))
		})
	}
}

// checkDraftsAfterACachedPrefix holds a conversation of two tokens, so that drafts are both
// accepted and rejected. The second turn reads a block in which drafts once stood, and the
// third a block more. Its reference is a plain prefill on the CPU in float32, which
// TestCPUMatchesTransformers holds to 1e-3.
func checkDraftsAfterACachedPrefix(t *testing.T, cfg host.Config, m fixture.Model) {
	const block, turnLength = 128, 100
	reference := inFloat32()
	reference.Model = m.Dir
	cfg.Model, cfg.MaxModelLen, cfg.SpeculativeConfig = m.Dir, 4*block, fourDrafts
	engine, cpu := start(t, cfg), start(t, reference)

	var d deviation
	tokens := host.Tokens(m.Prompts[len(m.Prompts)-1].Tokens)
	for turn := range 3 {
		got, err := engine.Generate(t.Context(), host.Request{Prompt: tokens, Params: host.Params{
			AllowedTokens: []int32{7, 8}, MaxTokens: turnLength, Seed: new(int64(turn)), Temperature: new(2.0), Logprobs: new(0),
		}})
		require.NoError(t, err)
		assert.Equal(t, turn*block, got[0].CachedTokens)

		tokens = slices.Concat(tokens, got[0].Tokens)
		plain, err := cpu.Generate(t.Context(), host.Request{Prompt: tokens, Params: host.Params{MaxTokens: 1, PromptLogprobs: new(0)}})
		require.NoError(t, err)
		var want []float32
		for _, l := range plain[0].PromptLogprobs[len(tokens)-1-turnLength:] {
			want = append(want, l.Logprob)
		}
		d.add(t, want, got[0].Logprobs)
	}
	t.Logf("%d logprobs: mean %.2g, which is %.2f times transformers' in bfloat16", d.count, d.mean(), d.mean()/m.BF16Mean)
	assert.LessOrEqual(t, d.mean(), bfloat16Bound(m))

	stats := engine.Stats()
	assert.Positive(t, stats.AcceptedDrafts[0])
	assert.Less(t, stats.AcceptedDrafts[0], stats.Drafts)
	assert.Zero(t, stats.PluginRestarts)
}

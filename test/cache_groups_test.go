//go:build linux && cgo

package test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

// cacheKinds has the smallest fixtures with a window, a sparse latent cache and a state.
var cacheKinds = []string{"gpt-oss", "deepseek-odd", "qwen3-next-odd"}

// withShortReach returns the folder of a fixture, changed so that a few tokens outrun
// its window or its indexer's choice. Its expected values no longer hold.
func withShortReach(t *testing.T, name string) string {
	m := fixture.Load(t, name)
	if m.Window > 0 {
		m.SetConfig(t, map[string]any{"sliding_window": 7})
	}
	if m.IndexTopK > 0 {
		m.SetConfig(t, map[string]any{"index_topk": 9})
	}
	return m.Dir
}

func TestSparseAttentionMatchesTransformersPastItsChoice(t *testing.T) {
	if testing.Short() {
		t.Skip("deepseek-odd has a choice of only 9 positions, and stands in")
	}
	for _, name := range []string{"deepseek-v32", "glm5"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := fixture.Load(t, name).PastTopK(t)
			engine := start(t, host.Config{Model: m.Dir, Device: "cpu", DType: "float32", MaxNumSeqs: 1})
			var d deviation
			d.add(t, m.Prompts[0].Logprobs, scoreOn(t, engine, m.Prompts)[0].PromptLogprobs[m.IndexTopK:])
			float32Tolerance.check(t, "prefill", d)
			float32Tolerance.check(t, "decode", decodeDeviation(t, engine, m.Prompts))
		})
	}
}

func TestTheSecondTurnOfAChatReusesTheFirst(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	text := func(tokens int) (all []int32) {
		for range tokens {
			all = append(all, 3+rng.Int32N(250))
		}
		return all
	}
	history, question := text(1900), text(50)
	for _, name := range []string{"qwen3-next-odd", "gpt-oss"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := host.Config{Model: fixture.Load(t, name).Dir, Device: "cpu", MaxModelLen: 2048}
			engine := start(t, cfg)
			cfg.DisablePrefixCaching = true
			uncached := start(t, cfg)
			turn := func(e *host.Engine, prompt []int32, tokens int) host.Output {
				outputs, err := e.Generate(t.Context(), host.Request{Prompt: host.Tokens(prompt), Params: host.Params{
					MaxTokens: tokens, IgnoreEOS: true, Temperature: new(0.0), Logprobs: new(1),
				}})
				require.NoError(t, err)
				return outputs[0]
			}
			reply := turn(engine, history, 50).Tokens
			for kind, prompt := range map[string][]int32{
				"the reply as it was": slices.Concat(history, reply, question),
				// A template that drops reasoning also changes the prompt's last few tokens.
				"the reply rewritten": slices.Concat(history[:len(history)-4], question, question),
			} {
				got := turn(engine, prompt, 8)
				t.Logf("with %s, %d of %d tokens are computed again", kind, len(prompt)-got.CachedTokens, len(prompt))
				assert.LessOrEqual(t, len(prompt)-got.CachedTokens, len(prompt)/4, kind)
				assert.Equal(t, bitsOf([]host.Output{turn(uncached, prompt, 8)}), bitsOf([]host.Output{got}), kind)
			}
		})
	}
}

func TestRevision1RunsAModelAsFarAsItsWindowOrRefusesIt(t *testing.T) {
	cfg := host.Config{Device: "cpu", DType: "float32", Plugins: host.PluginConfig{Revision: 1, Dirs: []string{pluginDir(t)}}}
	m := fixture.Load(t, "mistral-window")
	cfg.Model = m.Dir
	engine := start(t, cfg)
	assert.Equal(t, m.Window, engine.Info().Config.MaxModelLen)
	float32Tolerance.check(t, "prefill", prefillDeviation(t, m.Prompts[:1], scoreOn(t, engine, m.Prompts[:1])))

	cfg.Model = fixture.Load(t, "qwen3-next-odd").Dir
	_, err := host.New(t.Context(), cfg)
	assert.ErrorContains(t, err, "cache groups")
}

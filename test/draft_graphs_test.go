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

// replayAgainstEager runs three requests without graphs and with them. They end at different times,
// one crosses into a new block, and all use two tokens, so that some drafts are accepted.
func replayAgainstEager(t *testing.T, cfg host.Config, adapters ...string) host.Stats {
	var requests []host.Request
	for i, length := range []int{min(118, cfg.MaxModelLen/2), 5, 9} {
		requests = append(requests, host.Request{Prompt: host.Tokens(slices.Repeat([]int32{7, 8, 8}, 40)[i:][:length]), Params: host.Params{
			AllowedTokens: []int32{7, 8}, MaxTokens: 24 - 5*i, Seed: new(int64(i)), Temperature: new(float64(i)), Logprobs: new(0),
		}})
		if i < len(adapters) {
			requests[i].Params.Adapter = adapters[i]
		}
	}
	run := func(eager bool) ([]bits, host.Stats) {
		cfg.EnforceEager = eager
		engine := start(t, cfg)
		outputs, err := engine.Generate(t.Context(), requests...)
		require.NoError(t, err)
		return bitsOf(outputs), engine.Stats()
	}
	want, eager := run(true)
	got, s := run(false)
	assert.Equal(t, want, got)
	assert.Equal(t, eager.AcceptedDrafts, s.AcceptedDrafts)
	assert.Positive(t, s.Steps["SpecDecoding"])
	assert.Equal(t, s.Steps["DecodeOnly"]+s.Steps["SpecDecoding"], s.Counters["graph_replays"])
	assert.Zero(t, s.Counters["graph_fallbacks"])
	assert.Zero(t, s.PluginRestarts)
	return s
}

func TestLookupDraftsAreVerifiedInGraphs(t *testing.T) {
	inEachRelease(t, func(t *testing.T, _ string) {
		for _, name := range groupModels() {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				cfg := onStandIn(1, false)
				cfg.Model, cfg.SpeculativeConfig, cfg.NumBlocks = withShortReach(t, name), fourDrafts, 32
				s := replayAgainstEager(t, cfg)
				assert.Positive(t, s.AcceptedDrafts[0])
			})
		}
	})
}

func TestDraftsAreVerifiedInGraphsWithAdapters(t *testing.T) {
	useStandIn(t)
	cfg := withAdapters(t, onStandIn(1, false), llamaAdapters[:2]...)
	cfg.MaxLoRAs, cfg.SpeculativeConfig = 2, fourDrafts
	replayAgainstEager(t, cfg, llamaAdapters[0], "", llamaAdapters[1])
}

func TestEveryPassOfADrafterIsAReplay(t *testing.T) {
	useStandIn(t)
	type deployment struct {
		drafter        string
		devices        int
		expertParallel bool
	}
	deployments := []deployment{{"draft_model", 1, false}, {"qwen3.5-moe-mtp-narrow", 2, true}}
	if !testing.Short() {
		deployments = append(deployments, []deployment{
			{"draft_model", 2, false}, {"qwen3.5-mtp", 1, false}, {"llama-eagle3-narrow", 1, false},
			{"deepseek-v3-mtp-narrow", 2, true}, {"glm5-mtp", 1, false},
		}...)
	}
	for _, c := range deployments {
		t.Run(fmt.Sprint(c.drafter, "/", c.devices), func(t *testing.T) {
			t.Parallel()
			cfg := onStandIn(c.devices, c.expertParallel)
			if cfg.NumBlocks = 32; c.drafter == "draft_model" {
				cfg.Model, cfg.SpeculativeConfig = draftedModel(t, "llama", c.drafter)
			} else {
				cfg = withDrafter(cfg, fixture.LoadDrafter(t, c.drafter))
			}
			s := replayAgainstEager(t, cfg)
			t.Log(s.Steps, s.Counters, s.AcceptedDrafts)
			// Three passes follow each step, and are counted with the next. Only the first after a prefill is eager.
			assert.GreaterOrEqual(t, s.Counters["draft_graph_replays"], 3*s.Counters["graph_replays"]-1)
			assert.Zero(t, s.Counters["draft_graph_fallbacks"])
		})
	}
}

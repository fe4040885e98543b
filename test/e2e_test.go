//go:build e2e && linux && cgo

package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

// realModel is what transformers makes of the real model in float32.
type realModel struct {
	Model string
	Cases []realCase
	Chat  realCase
}

type realCase struct {
	Prompt       string
	Messages     []host.Message
	PromptTokens []int32 `json:"prompt_token_ids"`
	Tokens       []int32 `json:"token_ids"`
	Text         string
	Logprobs     []float32
}

// startReal starts an engine on the real model. Only an outage of the hub skips.
func startReal(t testing.TB, cfg host.Config) (*host.Engine, realModel) {
	data, err := os.ReadFile("../testdata/smollm2.json")
	require.NoError(t, err)
	var want realModel
	require.NoError(t, json.Unmarshal(data, &want))

	cfg.Model, cfg.Progress, cfg.Plugins.Dirs = want.Model, os.Stderr, []string{pluginDir(t)}
	engine, err := host.New(t.Context(), cfg)
	if errors.Is(err, host.ErrHubUnavailable) {
		fmt.Fprintf(os.Stderr, "\n*** SKIPPED %s: THE MODEL HUB IS UNAVAILABLE: %v\n\n", t.Name(), err)
		t.SkipNow()
	}
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })
	return engine, want
}

func TestRealModelInFloat32EqualsTransformers(t *testing.T) {
	engine, want := startReal(t, host.Config{Device: "cpu", DType: "float32"})
	greedy := host.Params{Temperature: new(0.0), MaxTokens: 64, IgnoreEOS: true, KeepSpecialTokens: true, Logprobs: new(0)}
	var requests []host.Request
	for _, c := range want.Cases {
		requests = append(requests, host.Request{Prompt: host.Text(c.Prompt), Params: greedy})
	}
	greedy.MaxTokens = len(want.Chat.Tokens)
	outputs, err := engine.Generate(t.Context(), append(requests, host.Request{Prompt: host.Chat{Messages: want.Chat.Messages}, Params: greedy})...)
	require.NoError(t, err)

	var d deviation
	for i, c := range append(want.Cases, want.Chat) {
		assert.Equal(t, c.PromptTokens, outputs[i].PromptTokens)
		assert.Equal(t, c.Tokens, outputs[i].Tokens)
		if c.Prompt != "" {
			assert.Equal(t, c.Text, outputs[i].Text)
			d.add(t, c.Logprobs, outputs[i].Logprobs)
		}
	}
	t.Logf("%d greedy tokens; logprobs differ by %.2g at worst", d.count, d.worst)
	assert.Less(t, d.worst, float32Tolerance.worst)
}

func TestRealModelTeacherForcedAgreesWithTransformers(t *testing.T) {
	useStandIn(t)
	for _, device := range []string{"cpu", "ascend"} {
		t.Run(device, func(t *testing.T) {
			engine, want := startReal(t, host.Config{Device: device, MaxNumSeqs: 4})
			agreed, positions := 0, 0
			for _, c := range want.Cases {
				outputs, err := engine.Generate(t.Context(), host.Request{
					Prompt: host.Tokens(slices.Concat(c.PromptTokens, c.Tokens)), Params: host.Params{MaxTokens: 1, PromptLogprobs: new(1)},
				})
				require.NoError(t, err)
				for _, scores := range outputs[0].PromptLogprobs[len(c.PromptTokens)-1:] {
					if positions++; scores.Top[0].Token == scores.Token {
						agreed++
					}
				}
			}
			t.Logf("the first choice agrees at %d of %d positions", agreed, positions)
			assert.GreaterOrEqual(t, float64(agreed), 0.95*float64(positions))
		})
	}
}

func TestFiftySignalsLoseNothing(t *testing.T) {
	t.Run("SIGKILL", func(t *testing.T) { signalAtRandom(t, syscall.SIGKILL, 50) })
	t.Run("SIGSTOP", func(t *testing.T) { signalAtRandom(t, syscall.SIGSTOP, 50) })
}

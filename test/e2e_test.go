//go:build e2e && linux && cgo

package test

import (
	"cmp"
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

// realModel is what transformers makes of a real model in float32.
type realModel struct {
	Model string
	Cases []realCase
	// Chat is nil if the model's template holds today's date.
	Chat *realCase
}

type realCase struct {
	Prompt       string
	Messages     []host.Message
	PromptTokens []int32 `json:"prompt_token_ids"`
	Tokens       []int32 `json:"token_ids"`
	Text         string
	Logprobs     []float32
}

// realModels name files in testdata: a dense model, and a mixture of experts.
var realModels = []string{"smollm2", "granite"}

// realContext holds every case, and keeps the memory that a start sets aside small.
const realContext = 256

// startReal starts an engine on the dense real model.
func startReal(t testing.TB, cfg host.Config) (*host.Engine, realModel) {
	return startRealModel(t, "smollm2", cfg)
}

// startRealModel starts an engine on one of realModels.
func startRealModel(t testing.TB, name string, cfg host.Config) (*host.Engine, realModel) {
	data, err := os.ReadFile("../testdata/" + name + ".json")
	require.NoError(t, err)
	var want realModel
	require.NoError(t, json.Unmarshal(data, &want))
	cfg.Model = want.Model
	return startFromHub(t, cfg), want
}

// startFromHub skips the test only for an outage of the hub.
func startFromHub(t testing.TB, cfg host.Config) *host.Engine {
	cfg.Progress, cfg.Plugins.Dirs = os.Stderr, []string{pluginDir(t)}
	engine, err := host.New(t.Context(), cfg)
	if errors.Is(err, host.ErrHubUnavailable) {
		fmt.Fprintf(os.Stderr, "\n*** SKIPPED %s: THE MODEL HUB IS UNAVAILABLE: %v\n\n", t.Name(), err)
		t.SkipNow()
	}
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, engine.Close()) })
	return engine
}

func TestRealModelInFloat32EqualsTransformers(t *testing.T) {
	for _, name := range realModels {
		t.Run(name, func(t *testing.T) { checkGreedyInFloat32(t, name) })
	}
}

func checkGreedyInFloat32(t *testing.T, name string) {
	engine, want := startRealModel(t, name, host.Config{Device: "cpu", DType: "float32", MaxModelLen: realContext})
	greedy := host.Params{Temperature: new(0.0), MaxTokens: 64, IgnoreEOS: true, KeepSpecialTokens: true, Logprobs: new(0)}
	var requests []host.Request
	for _, c := range want.Cases {
		requests = append(requests, host.Request{Prompt: host.Text(c.Prompt), Params: greedy})
	}
	cases := want.Cases
	if want.Chat != nil {
		greedy.MaxTokens = len(want.Chat.Tokens)
		requests = append(requests, host.Request{Prompt: host.Chat{Messages: want.Chat.Messages}, Params: greedy})
		cases = append(cases, *want.Chat)
	}
	outputs, err := engine.Generate(t.Context(), requests...)
	require.NoError(t, err)

	var d deviation
	for i, c := range cases {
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
	t.Setenv("BELAY_SIM_MEMORY", "4294967296")
	for _, name := range realModels {
		for _, device := range []string{"cpu", "ascend"} {
			t.Run(name+"/"+device, func(t *testing.T) { checkFirstChoices(t, name, device) })
		}
	}
}

func checkFirstChoices(t *testing.T, name, device string) {
	engine, want := startRealModel(t, name, host.Config{Device: device, MaxNumSeqs: 4, MaxModelLen: realContext, MaxNumBatchedTokens: realContext})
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
}

func TestFiftySignalsLoseNothing(t *testing.T) {
	t.Run("SIGSTOP", func(t *testing.T) { signalAtRandom(t, "llama", "llama-eagle-narrow", syscall.SIGSTOP, 50) })
	for _, c := range [][2]string{
		{"llama", ""}, {"llama", "llama-eagle3-narrow"}, {"gpt-oss", "draft_model"}, {"deepseek-odd", "deepseek-odd-mtp"},
		{"deepseek-v3", ""}, {"qwen3-next-odd", ""}, {"qwen3.5-moe", "qwen3.5-moe-mtp-narrow"},
	} {
		t.Run("SIGKILL with "+cmp.Or(c[1], c[0]), func(t *testing.T) { signalAtRandom(t, c[0], c[1], syscall.SIGKILL, 50) })
	}
}

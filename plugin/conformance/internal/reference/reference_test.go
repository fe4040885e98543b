package reference

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func load(t *testing.T, dir string) *Model {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, "config.json"))
	require.NoError(t, err)
	// The fixtures leave some keys to their classes' defaults.
	c := Config{NormEps: 1e-6, RoPETheta: 10000}
	require.NoError(t, json.Unmarshal(data, &c))
	switch c.ModelType {
	case "mixtral":
		c.NormEps, c.RoPETheta, c.TopK = 1e-5, 1e6, 2
	case "glm4_moe":
		c.NormEps = 1e-5
	}
	require.NoError(t, json.Unmarshal(data, &c))
	// transformers 5 nests rope_theta, and MiniMax gives the rotary share as a size.
	others := struct {
		RoPE       *Config `json:"rope_parameters"`
		RotarySize float64 `json:"rotary_dim"`
	}{RoPE: &c}
	require.NoError(t, json.Unmarshal(data, &others))
	c.HeadSize = cmp.Or(c.HeadSize, c.HiddenSize/c.Heads)
	c.Rotary = cmp.Or(c.Rotary, others.RotarySize/float64(c.HeadSize))

	weights := map[string]Tensor{}
	for name, stored := range (fixture.Model{Dir: dir}).Tensors(t) {
		dtype := map[safetensors.DType]plugin.DType{safetensors.BF16: plugin.BFloat16, safetensors.F16: plugin.Float16, safetensors.F32: plugin.Float32}[stored.DType]
		tensor := Tensor{Shape: stored.Shape}
		for _, v := range (device.Array{DType: dtype, Rows: 1, Cols: len(stored.Data) / dtype.Size(), Data: stored.Data}).Float32s() {
			tensor.Values = append(tensor.Values, float64(v))
		}
		weights[name] = tensor
	}
	return New(c, weights)
}

func TestModelAgreesWithTransformers(t *testing.T) {
	for _, c := range Configs() {
		if c.ModelType == "phi3" {
			continue // Its fixtures have LongRoPE, which the reference lacks.
		}
		t.Run(c.ModelType, func(t *testing.T) {
			want := fixture.Load(t, strings.NewReplacer("_", "-", "granitemoe", "granite-moe").Replace(c.ModelType))
			model := load(t, want.Dir)
			long := want.Prompts[len(want.Prompts)-1]
			for i, logprob := range long.Logprobs[:min(48, len(long.Logprobs))] {
				require.InDelta(t, logprob, model.Predict(long.Tokens[:i+1]).Logprobs[long.Tokens[i+1]], 2e-4, "position %d", i+1)
			}
			tokens := slices.Clone(want.Prompts[0].Tokens)
			for _, token := range want.Prompts[0].Greedy {
				require.Equal(t, token, model.Predict(tokens).Ranked[0])
				tokens = append(tokens, token)
			}
		})
	}
}

func TestSavedCheckpointHoldsTheModelExactly(t *testing.T) {
	model, dir := Generate(Configs()[0]), t.TempDir()
	require.NoError(t, model.Save(dir))
	saved := load(t, dir)
	assert.Equal(t, model.Config, saved.Config)
	assert.Equal(t, model.Predict([]int32{5, 299, 0}), saved.Predict([]int32{5, 299, 0}))
}

func TestChoiceOfExpertsIsSureOnlyBeyondTheSlack(t *testing.T) {
	softmax := New(Config{Mixture: Mixture{TopK: 2}}, nil)
	grouped := New(Config{Mixture: Mixture{TopK: 1, Groups: 2, TopGroups: 1}},
		map[string]Tensor{"e_score_correction_bias": {Values: []float64{0, 0, 0, 0.1}}})
	for name, c := range map[string]struct {
		model  *Model
		logits []float64
		want   []int
		// The choice is sure with the first slack, but not with the second.
		sure, unsure float64
	}{
		"the third is 0.5 behind": {softmax, []float64{1, 3, 3.01, 2.5}, []int{2, 1}, 0.49, 0.51},
		// Near 0 a sigmoid has the slope 1/4, so a slack of 0.2 closes the 0.1 between two sums of two.
		"the bias decides the group": {grouped, []float64{0, 0, 0, 0}, []int{3}, 0.19, 0.21},
		"a near tie in the group":    {grouped, []float64{1, 1.1, -5, -5}, []int{1}, 0.09, 0.11},
	} {
		chosen, sure := c.model.choose("", c.logits, c.sure)
		assert.Equal(t, c.want, chosen, name)
		assert.True(t, sure, name)
		_, sure = c.model.choose("", c.logits, c.unsure)
		assert.False(t, sure, name)
	}
}

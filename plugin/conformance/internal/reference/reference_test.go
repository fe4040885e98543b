package reference

import (
	"cmp"
	"encoding/json"
	"errors"
	"math"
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
	"github.com/belay-engine/belay/worker/nn/rope"
)

// readConfig also returns the keys that describe RoPE.
func readConfig(t *testing.T, dir string) (Config, rope.Config) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(dir, "config.json"))
	require.NoError(t, err)
	var outer struct {
		Type string          `json:"model_type"`
		Text json.RawMessage `json:"text_config"`
	}
	require.NoError(t, json.Unmarshal(data, &outer))
	if outer.Text != nil {
		data = outer.Text
	}
	// The fixtures leave some keys to their classes' defaults.
	c := Config{NormEps: 1e-6, RoPETheta: 10000, Tied: outer.Type == "gemma3_text"}
	switch outer.Type {
	case "mixtral":
		c.NormEps, c.RoPETheta, c.TopK = 1e-5, 1e6, 2
	case "glm4_moe", "gpt_oss", "glm_moe_dsa":
		c.NormEps = 1e-5
	}
	// transformers 5 nests rope_theta, and MiniMax gives the rotary share as a size.
	others := struct {
		RoPE       *Config  `json:"rope_parameters"`
		RotarySize float64  `json:"rotary_dim"`
		Indexers   []string `json:"indexer_types"`
	}{RoPE: &c}
	scaling := rope.Config{PartialRotaryFactor: 1}
	require.NoError(t, errors.Join(json.Unmarshal(data, &c), json.Unmarshal(data, &others), json.Unmarshal(data, &scaling)))
	c.HeadSize = cmp.Or(c.HeadSize, c.HiddenSize/c.Heads)
	c.Rotary = cmp.Or(c.Rotary, others.RotarySize/float64(c.HeadSize))
	for _, kind := range others.Indexers {
		c.IndexPattern += strings.ToUpper(kind[:1])
	}
	return c, scaling
}

// scaleRoPE lends the model the worker's angles for a scaled RoPE, which the suite's
// own checkpoints never have.
func scaleRoPE(t *testing.T, m *Model, scaling rope.Config) {
	t.Helper()
	size := cmp.Or(m.RoPESize, m.HeadSize)
	e, err := rope.New(&scaling, size)
	require.NoError(t, err)
	table := e.Table(e.MaxPositions, size).Float32s()
	m.angle = func(layer, position, pair, pairs int) (sin, cos float64) {
		if m.isGemma() && m.slides(layer) {
			return m.plainAngle(layer, position, pair, pairs)
		}
		return float64(table[position*size+pairs+pair]), float64(table[position*size+pair])
	}
	if m.Rank > 0 {
		m.Scores = e.ScoreFactor / math.Sqrt(float64(m.NoPESize+m.RoPESize))
	}
}

func readWeights(t *testing.T, dir string) map[string]Tensor {
	t.Helper()
	weights := map[string]Tensor{}
	for name, stored := range (fixture.Model{Dir: dir}).Tensors(t) {
		if strings.HasSuffix(name, "_ids") {
			continue // BERT's checkpoints hold buffers of integers.
		}
		dtype := map[safetensors.DType]plugin.DType{safetensors.BF16: plugin.BFloat16, safetensors.F16: plugin.Float16, safetensors.F32: plugin.Float32}[stored.DType]
		tensor := Tensor{Shape: stored.Shape}
		for _, v := range (device.Array{DType: dtype, Rows: 1, Cols: len(stored.Data) / dtype.Size(), Data: stored.Data}).Float32s() {
			tensor.Values = append(tensor.Values, float64(v))
		}
		if module, _, _ := strings.Cut(name, "."); slices.Contains([]string{"embed_tokens", "layers", "norm"}, module) {
			name = "model." + name // The checkpoint was saved without a head.
		}
		weights[strings.Replace(name, "language_model.", "", 1)] = tensor
	}
	return weights
}

func load(t *testing.T, dir string) *Model {
	t.Helper()
	c, scaling := readConfig(t, dir)
	m := New(c, readWeights(t, dir))
	if scaling.Scaling != nil && c.Tower.Layers == 0 {
		scaleRoPE(t, m, scaling)
	}
	return m
}

func TestModelAgreesWithTransformers(t *testing.T) {
	for _, c := range Configs() {
		if c.ModelType == "phi3" {
			continue // Its fixtures have LongRoPE, which the reference lacks.
		}
		t.Run(c.ModelType, func(t *testing.T) {
			// Of DeepSeek-V3.2's fixtures, only the odd one has an indexer that leaves out some of 48 tokens.
			agrees(t, strings.NewReplacer(
				"gemma3_text", "gemma3", "deepseek_v32", "deepseek-odd", "glm_moe_dsa", "glm5", "qwen3_5_text", "qwen3.5",
				"granitemoe", "granite-moe", "_", "-").Replace(c.ModelType))
		})
	}
	t.Run("mistral with a window", func(t *testing.T) { agrees(t, "mistral-window") })
}

func agrees(t *testing.T, name string) {
	want := fixture.Load(t, name)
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
}

func TestSharedIndexerAgreesWithTransformers(t *testing.T) {
	if testing.Short() {
		t.Skip("the fixture's indexer leaves nothing out of the first 2,048 tokens")
	}
	want := fixture.Load(t, "glm5").PastTopK(t)
	model, long := load(t, want.Dir), want.Prompts[0]
	for i, logprob := range long.Logprobs[:32] {
		position := want.IndexTopK + 1 + i
		require.InDelta(t, logprob, model.Predict(long.Tokens[:position]).Logprobs[long.Tokens[position]], 2e-4, "position %d", position)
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

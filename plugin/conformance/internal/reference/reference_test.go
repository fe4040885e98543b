package reference

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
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
	c := Config{NormEps: 1e-6}
	require.NoError(t, json.Unmarshal(data, &c))
	// transformers 5 nests rope_theta.
	require.NoError(t, json.Unmarshal(data, &struct {
		RoPE *Config `json:"rope_parameters"`
	}{&c}))

	weights := map[string]Tensor{}
	for name, stored := range (fixture.Model{Dir: dir}).Tensors(t) {
		dtype := map[safetensors.DType]plugin.DType{safetensors.BF16: plugin.BFloat16, safetensors.F16: plugin.Float16}[stored.DType]
		tensor := Tensor{Shape: stored.Shape}
		for _, v := range (device.Array{DType: dtype, Rows: 1, Cols: len(stored.Data) / 2, Data: stored.Data}).Float32s() {
			tensor.Values = append(tensor.Values, float64(v))
		}
		weights[name] = tensor
	}
	return New(c, weights)
}

func TestModelAgreesWithTransformers(t *testing.T) {
	for _, c := range Configs() {
		t.Run(c.ModelType, func(t *testing.T) {
			want := fixture.Load(t, c.ModelType)
			model := load(t, want.Dir)
			long := want.Prompts[len(want.Prompts)-1]
			for i, logprob := range long.Logprobs[:48] {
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

package models

import (
	"maps"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func TestAModelSlimCheckpointIsDetectedAndCounted(t *testing.T) {
	m := fixture.ModelSlim(t, "static")
	m.SetConfig(t, object{"quantization_config": object{"model_quant_type": "W8A8"}})
	m.WriteFile(t, "model.safetensors.index.json", []byte(`{"weight_map":{"lm_head.weight":"left-behind.safetensors"}}`))
	s, err := inspect(m.Dir)
	require.NoError(t, err)
	const layers = 2 * 64 * (256 + 128 + 128 + 256 + 3*128)
	assert.Equal(t, "ascend", s.Scheme.Name)
	assert.Equal(t, plugin.Float16, s.DType)
	assert.EqualValues(t, layers, s.QuantizedParameters)
	assert.EqualValues(t, layers+2*512*64+5*64, s.Parameters)

	_, err = s.Load(&naiveDevice{t: t}, 0, idle(s), testLimits)
	assert.ErrorContains(t, err, "is not a device.W8A8")
}

func TestModelSlimShardsNeedNoIndex(t *testing.T) {
	m := fixture.ModelSlim(t, "mixed")
	require.NoError(t, os.Remove(m.Path("quant_model_weights.safetensors.index.json")))
	_, err := inspect(m.Dir)
	assert.NoError(t, err)
}

func TestWhatModelSlimCanDoAndBelayCannotIsRefusedByName(t *testing.T) {
	const q, up = "model.layers.0.self_attn.q_proj.", "model.layers.0.mlp.up_proj."
	floats := func(n int, value float32) fixture.Tensor {
		values := make([]float32, n)
		values[n-1] = value
		return fixture.Tensor{DType: "F32", Shape: []uint64{uint64(n)}, Data: device.NewArray(plugin.Float32, n, values).Data}
	}
	for _, c := range []struct {
		labels  object
		tensors tensors
		want    string
	}{
		{labels: object{q + "weight": "W4A4_DYNAMIC"}, want: "has the scheme W4A4_DYNAMIC, which is not supported"},
		{labels: object{"kv_cache_type": "C8"}, want: `kv_cache_type "C8" is not supported`},
		{labels: object{"fa_quant_type": "FAQuant"}, want: `fa_quant_type "FAQuant" is not supported`},
		{labels: object{q + "weight": "FLOAT"}, want: "has type I8; only BF16"},
		{labels: object{headWeight: "W8A8"}, want: "has type F16, but its quantization scheme calls for I8"},
		{labels: object{q + "weight": "W8A8_DYNAMIC"}, want: `q_proj.deq_scale" has no place`},
		{labels: object{up + "weight": "W8A8_DYNAMIC"}, want: "run as one matmul"},
		{tensors: tensors{up + "input_scale": floats(1, 3)}, want: "the same input scale"},
		{tensors: tensors{q + "weight_offset": floats(256, 1)}, want: "asymmetric weights are not supported"},
		{tensors: tensors{q + "input_scale": floats(1, 0)}, want: `input_scale" holds 0`},
		{tensors: tensors{q + "input_scale": floats(64, 1)}, want: "has shape [64]"},
		{tensors: tensors{q + "input_offset": floats(1, 128)}, want: "a whole number from -128 to 127"},
		{tensors: tensors{q + "quant_bias": {}}, want: `quant_bias" is missing`},
		{
			labels: object{embeddingWeight: "W8A8_DYNAMIC"},
			tensors: tensors{
				embeddingWeight:                   {DType: "I8", Shape: []uint64{512, 64}, Data: make([]byte, 512*64)},
				"model.embed_tokens.weight_scale": floats(512, 1),
			},
			want: "quantizes the embedding",
		},
	} {
		t.Run(c.want, func(t *testing.T) {
			m := fixture.ModelSlim(t, "static")
			m.SetDescription(t, c.labels)
			m.EditTensors(t, func(all tensors) {
				for name, tensor := range c.tensors {
					if all[name] = tensor; tensor.Data == nil {
						delete(all, name)
					}
				}
			})
			_, err := inspect(m.Dir)
			assert.ErrorContains(t, err, c.want)
		})
	}
}

func TestAQuantizationConfigWithoutLabelsIsRefused(t *testing.T) {
	m := fixture.Load(t, "llama")
	m.SetConfig(t, object{"quantization_config": object{"quant_method": "ascend"}})
	_, err := inspect(m.Dir)
	assert.ErrorContains(t, err, "quant_model_description.json: file does not exist")
}

func TestQuantizedExpertsThatCannotRunAreRefusedByName(t *testing.T) {
	const mlp = "model.layers.1.mlp."
	const up = mlp + "experts.7.up_proj."
	int8s := func(rows, cols uint64) fixture.Tensor {
		return fixture.Tensor{DType: "I8", Shape: []uint64{rows, cols}, Data: make([]byte, rows*cols)}
	}
	row := fixture.Tensor{DType: "F32", Shape: []uint64{64}, Data: make([]byte, 4*64)}
	for _, c := range []struct {
		labels  object
		tensors tensors
		want    string
	}{
		{tensors: tensors{up + "weight": int8s(16, 64)}, want: `experts.7.up_proj.weight" has shape [16 64], but config.json implies [32 64]`},
		{tensors: tensors{up + "weight_scale_second": row}, want: `experts.7.up_proj.weight_scale_second" has a scale per group`},
		{tensors: tensors{up + "bias": row}, want: "experts.7.up_proj has a bias"},
		{tensors: tensors{mlp + "gate.weight": int8s(8, 64)}, want: `mlp.gate.weight" has type I8`},
		{labels: object{up + "weight": "W8A8_DYNAMIC"}, tensors: tensors{up + "weight": int8s(64, 64)}, want: "experts.7.up_proj run as one matmul"},
	} {
		t.Run(c.want, func(t *testing.T) {
			m := fixture.ModelSlimExperts(t, "qwen3-moe-w4a8")
			m.SetDescription(t, c.labels)
			m.EditTensors(t, func(all tensors) { maps.Copy(all, c.tensors) })
			_, err := inspect(m.Dir)
			assert.ErrorContains(t, err, c.want)
		})
	}
}

package quant

import (
	"encoding/json"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// packedByTools returns the layers that scripts/fixtures/weight_only.py wrote, and each one's config.
func packedByTools(t testing.TB) (tensors, map[string]Config) {
	stored := fixture.Model{Dir: "../../../testdata/weight-only"}
	text, err := os.ReadFile(stored.Path("layers.json"))
	require.NoError(t, err)
	var configs map[string]Config
	require.NoError(t, json.Unmarshal(text, &configs))
	return stored.Tensors(t), configs
}

// openLayer returns one of those layers, in a checkpoint of its own, and what its tool makes of it.
func openLayer(t *testing.T, all tensors, config Config, layer string) (m Matrix, want device.Array, err error) {
	own, stored := maps.Clone(all), all[layer+".want"]
	maps.DeleteFunc(own, func(name string, t safetensors.Tensor) bool {
		return !strings.HasPrefix(name, layer+".") || name == layer+".want" || t.Data == nil
	})
	dtype := map[safetensors.DType]plugin.DType{safetensors.F16: plugin.Float16, safetensors.BF16: plugin.BFloat16}[stored.DType]
	want = device.Array{DType: dtype, Rows: int(stored.Shape[0]), Cols: int(stored.Shape[1]), Data: stored.Data}
	c := openTensors(t, config, own)
	c.WidenTo(dtype)
	if m, err = c.Matrix(layer, want.Rows, want.Cols, false); err == nil {
		err = c.CheckUsed()
	}
	return m, want, err
}

func requireDequantized(t *testing.T, all tensors, config Config, layer string) Matrix {
	m, want, err := openLayer(t, all, config, layer)
	require.NoError(t, err, layer)
	require.Equal(t, want.Float32s(), Widen(m.Read(), want.DType).Weight.Float32s(), layer)
	return m
}

func TestEachFormatDequantizesAsItsOwnToolDoes(t *testing.T) {
	type form struct {
		bits, groupSize int
		hasOffsets      bool
	}
	all, configs := packedByTools(t)
	forms := map[string]form{}
	for layer, config := range configs {
		if q := requireDequantized(t, all, config, layer).Read().Quantized; q != nil {
			forms[layer] = form{q.Bits, q.GroupSize, q.HasOffsets}
		}
	}
	assert.Len(t, configs, len(forms)+3, "FP8 is widened")
	assert.Equal(t, map[string]form{
		"awq": {4, 32, true}, "gptq-4": {4, 32, false}, "gptq-8-channel": {8, 32, false},
		"gptq-4-ragged": {4, 32, true}, "gptq-4-act-order": {4, 1, true},
		"gptq-4-v1": {4, 16, true}, "gptq-4-v2": {4, 16, true}, "gptq-8-v1": {8, 16, true}, "gptq-8-v2": {8, 16, true},
		"w4a16": {4, 32, false}, "w4a16-asymmetric": {4, 32, true}, "w4a16-channel": {4, 21, true},
		"w8a16-channel": {8, 21, false}, "w8a16-asymmetric": {8, 32, true},
	}, forms)
}

func changed(t *testing.T, config Config, changes string) Config {
	config = maps.Clone(config)
	require.NoError(t, json.Unmarshal([]byte(changes), &config))
	return config
}

func TestOtherSpellingsGiveTheSameWeights(t *testing.T) {
	all, configs := packedByTools(t)
	for _, c := range []struct {
		layer, config string
		tensors       tensors
	}{
		{layer: "awq", config: `{"quant_method":"AWQ","version":"GEMM","bits":null,"group_size":null,"w_bit":4,"q_group_size":32.0}`},
		{layer: "gptq-4", config: `{"bits":8,"group_size":128,"dynamic":{"-:lm_head":{},"+:.*4":{"bits":4,"group_size":32}}}`},
		{layer: "gptq-4-ragged", config: `{"sym":true}`, tensors: tensors{"gptq-4-ragged.g_idx": {}}},
		{layer: "gptq-4-v2", config: `{"checkpoint_format":null,"format":"gptq_v2"}`},
		{layer: "w4a16", config: `{"sparsity_config":{},"transform_config":{}}`, tensors: tensors{"w4a16.weight_zero_point": filled(safetensors.I8, 0, 10, 2)}},
		{layer: "w4a16", config: `{"format":"mixed-precision","config_groups":{
			"a":{"format":"pack-quantized","weights":{"num_bits":8,"strategy":"channel"}},
			"b":{"format":"pack-quantized","weights":{"num_bits":4,"strategy":"group","group_size":32}}}}`},
		{layer: "fp8-channel", config: `{"config_groups":{"a":{"weights":{"num_bits":8,"type":"float","strategy":"channel"},
			"input_activations":{"num_bits":8,"type":"float","dynamic":true}}}}`},
		{layer: "fp8-tensor", config: `{"quant_method":"fp8","activation_scheme":"static"}`, tensors: tensors{"fp8-tensor.input_scale": float32s([]float32{2})}},
	} {
		own := maps.Clone(all)
		maps.Copy(own, c.tensors)
		requireDequantized(t, own, changed(t, configs[c.layer], c.config), c.layer)
	}
}

func TestOtherVariantsAreRefusedByName(t *testing.T) {
	_, configs := packedByTools(t)
	group := func(text string) string { return `{"config_groups":{"a":` + text + `}}` }
	for _, c := range [][3]string{
		{"awq", `{"version":"gemv_fast"}`, `version "gemv_fast"`},
		{"awq", `{"zero_point":false}`, `zero_point "false"`},
		{"awq", `{"backend":"llm-awq"}`, `backend "llm-awq"`},
		{"awq", `{"bits":8}`, "weights of 8 bits"},
		{"awq", `{"group_size":0}`, "group_size in quantization_config (method \"awq\") is 0"},
		{"awq", `{"bits":"four"}`, "bits"},
		{"gptq-4", `{"bits":3}`, "weights of 3 bits"},
		{"gptq-4", `{"dynamic":{"+:x":{"bits":2}}}`, "weights of 2 bits"},
		{"gptq-4", `{"checkpoint_format":"marlin"}`, `checkpoint_format "marlin"`},
		{"gptq-4", `{"is_marlin_format":true}`, "is_marlin_format"},
		{"gptq-4", `{"pack_dtype":"int16"}`, `pack_dtype "int16"`},
		{"gptq-4", `{"adapter":{"name":"lora"}}`, "adapter in quantization_config"},
		{"w4a16", `{"kv_cache_scheme":{"num_bits":8}}`, "kv_cache_scheme"},
		{"w4a16", `{"transform_config":{"config_groups":{}}}`, "transform_config"},
		{"w4a16", `{"sparsity_config":{"format":"sparse-24-bitmask"}}`, `"sparse-24-bitmask"`},
		{"w4a16", `{"format":"marlin-24"}`, `in the format "marlin-24"`},
		{"w4a16", group(`{"weights":{"num_bits":8},"input_activations":{"num_bits":8}}`), `quantizes activations to 8 bits of type "int"`},
		{"w4a16", group(`{"weights":{"num_bits":4,"type":"float"}}`), `4-bit weights of type "float"`},
		{"w4a16", group(`{"weights":{"num_bits":3}}`), "3-bit weights"},
		{"w4a16", group(`{"weights":{"num_bits":4,"strategy":"tensor"}}`), `the strategy "tensor"`},
		{"w4a16", group(`{}`), "quantizes no weights"},
		{"fp8-block", group(`{"weights":{"num_bits":8,"type":"float","strategy":"block","block_structure":[0,8]}}`), "block_structure [0 8]"},
	} {
		assert.ErrorContains(t, changed(t, configs[c[0]], c[1]).Check(), c[2])
	}
}

func TestDamagedLayersAreRefusedByName(t *testing.T) {
	all, configs := packedByTools(t)
	filledWith := func(name string, value byte) safetensors.Tensor {
		tensor := all[name]
		tensor.Data = filled(safetensors.U8, value, uint64(len(tensor.Data))).Data
		return tensor
	}
	for _, c := range []struct {
		name   string
		tensor safetensors.Tensor
		want   string
	}{
		{"awq.qzeros", safetensors.Tensor{}, `"awq.qzeros" is missing`},
		{"awq.qweight", all["gptq-4.qweight"], "has shape [8 32], but config.json implies [64 20]"},
		{"awq.scales", filledWith("awq.scales", 0x7c), "not finite"},
		{"w4a16.weight_scale", filledWith("w4a16.weight_scale", 0xff), "not finite"},
		{"gptq-4.g_idx", filledWith("gptq-4.g_idx", 0xff), "holds -1, but each value must be a whole number from 0 to 1"},
		{"gptq-4.bias", filledWith("gptq-4.bias", 1), `"gptq-4.bias" has no place`},
		{"w4a16-asymmetric.weight_zero_point", safetensors.Tensor{}, `weight_zero_point" is missing`},
	} {
		own := maps.Clone(all)
		own[c.name] = c.tensor
		layer, _, _ := strings.Cut(c.name, ".")
		_, _, err := openLayer(t, own, configs[layer], layer)
		assertOneLine(t, err, c.want)
	}
	_, _, err := openLayer(t, all, nil, "awq")
	assertOneLine(t, err, "is from GPTQ or AWQ, but the quantization_config in config.json does not say so")
}

// BenchmarkReadRow reads a 4-bit matrix of an 8B model's MLP. A byte is a weight.
func BenchmarkReadRow(b *testing.B) {
	const rows, cols = 14336, 4096
	zeros := func(dtype safetensors.DType, size, rows, cols uint64) safetensors.Tensor {
		return safetensors.Tensor{DType: dtype, Shape: []uint64{rows, cols}, Data: make([]byte, size*rows*cols)}
	}
	for method, shape := range map[string][2]uint64{methodAWQ: {cols, rows / 8}, methodGPTQ: {cols / 8, rows}} {
		b.Run(method, func(b *testing.B) {
			m, err := openTensors(b, Config{"quant_method": method, "bits": 4, "group_size": 128}, tensors{
				"w.qweight": zeros(safetensors.I32, 4, shape[0], shape[1]),
				"w.qzeros":  zeros(safetensors.I32, 4, cols/128, rows/8), "w.scales": zeros(safetensors.F16, 2, cols/128, rows),
			}).Matrix("w", rows, cols, false)
			require.NoError(b, err)
			q, codes, scales, offsets := m.Read().Quantized, make([]int8, cols), make([]float32, cols/128), make([]float32, cols/128)
			b.SetBytes(rows * cols)
			for b.Loop() {
				for row := range rows {
					q.ReadRow(row, codes, scales, offsets)
				}
			}
		})
	}
}

package quant

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func fp8Config(rows, cols float64) Config {
	return Config{"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": []any{rows, cols}}
}

func openTensors(t testing.TB, config Config, all tensors) *Checkpoint {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "model.safetensors"), safetensors.Encode(all), 0o600))
	require.NoError(t, config.Check())
	c, err := Open(dir, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

// oracle returns what scripts/fixtures/formats.py wrote. A change without Data removes the tensor.
func oracle(t *testing.T, changes tensors) tensors {
	data, err := os.ReadFile("../../../testdata/formats.safetensors")
	require.NoError(t, err)
	entries, err := safetensors.ReadHeader(bytes.NewReader(data), int64(len(data)))
	require.NoError(t, err)
	all := tensors{}
	for _, e := range entries {
		all[e.Name] = safetensors.Tensor{DType: e.DType, Shape: e.Shape, Data: data[e.Start:e.End]}
	}
	maps.Copy(all, changes)
	maps.DeleteFunc(all, func(_ string, tensor safetensors.Tensor) bool { return tensor.Data == nil })
	return all
}

// filled returns a tensor of a one-byte type.
func filled(dtype safetensors.DType, value byte, shape ...uint64) safetensors.Tensor {
	n := 1
	for _, size := range shape {
		n *= int(size)
	}
	return safetensors.Tensor{DType: dtype, Shape: shape, Data: bytes.Repeat([]byte{value}, n)}
}

func float32s(values []float32, shape ...uint64) safetensors.Tensor {
	return safetensors.Tensor{DType: safetensors.F32, Shape: shape, Data: column(values...).Data}
}

func TestFP8IsWidenedToTheBitsOfTransformers(t *testing.T) {
	all := oracle(t, nil)
	c := openTensors(t, fp8Config(8, 10), all)
	assert.Equal(t, Scheme{Widened: "fp8"}, c.Scheme())
	for _, dtype := range []plugin.DType{plugin.BFloat16, plugin.Float16, plugin.Float32} {
		c.WidenTo(dtype)
		for _, layer := range []string{"f32", "bf16", "u8", "e8m0"} {
			m, err := c.Matrix(layer, 11, 27, false)
			require.NoError(t, err)
			assert.Zero(t, m.Form)
			assert.Equal(t, dtype, m.DType)
			want := device.Array{DType: dtype, Rows: 11, Cols: 27, Data: all[fmt.Sprintf("want.%s.%s", layer, dtype)].Data}
			assert.Equal(t, device.LinearPart{Name: layer, Weight: want}, m.Read(), "scales in %s, widened to %s", layer, dtype)
		}
	}
}

func TestAnFP8CheckpointMayHaveBiasesAndUnconvertedLayers(t *testing.T) {
	c := openTensors(t, fp8Config(128, 128), tensors{
		"q.weight":           {DType: safetensors.F8E4M3, Shape: []uint64{2, 1}, Data: []byte{0x38, 0xfe}},
		"q.weight_scale_inv": float32s([]float32{0.5}, 1, 1),
		"q.bias":             float32s([]float32{3, 4}, 2),
		"head.weight":        column(5, 6),
	})
	q, err := c.Matrix("q", 2, 1, true)
	require.NoError(t, err)
	assert.True(t, q.HasBias)
	assert.Equal(t, []float32{0.5, -224}, q.Read().Weight.Float32s())
	assert.Equal(t, []float32{3, 4}, q.Read().Bias.Float32s())
	head, err := c.Matrix("head", 2, 1, false)
	require.NoError(t, err)
	assert.Equal(t, []float32{5, 6}, head.Read().Weight.Float32s())
	assert.NoError(t, c.CheckUsed())
}

func TestExpertsOfGPTOSSHaveARowPerOutput(t *testing.T) {
	all := oracle(t, nil)
	c := openTensors(t, Config{"quant_method": "mxfp4"}, all)
	assert.Equal(t, Scheme{Widened: "mxfp4"}, c.Scheme())
	assert.False(t, c.HasStacked("absent"))
	weights := device.Array{DType: plugin.BFloat16, Rows: 10, Cols: 64, Data: all["want.experts"].Data}
	biases := device.Array{DType: plugin.Float32, Rows: 2, Cols: 5, Data: all["plain_bias"].Data}
	for _, tensor := range []string{"packed", "plain"} {
		assert.True(t, c.HasStacked(tensor))
		for i := range 2 {
			m, err := c.Transposed(tensor, i, 2, 5, 64)
			require.NoError(t, err)
			assert.True(t, m.HasBias)
			assert.Equal(t, device.LinearPart{Name: tensor, Weight: weights.Slice(5*i, 5*i+5), Bias: biases.Slice(i, i+1)}, m.Read())
		}
	}
}

// Each weight follows from its place, and the matrices are large enough to be divided.
func TestEveryThreadsShareIsInItsPlace(t *testing.T) {
	const rows, cols = 333, 608
	fp8Scales, mxScales := filled(safetensors.U8, 0, 3, 5), filled(safetensors.U8, 0, 1, rows, cols/32)
	for _, scales := range [][]byte{fp8Scales.Data, mxScales.Data} {
		for i := range scales {
			scales[i] = byte(127 + i%16)
		}
	}
	counting := make([]float32, rows*cols)
	for i := range counting {
		counting[i] = float32(i)
	}
	bias := float32s(make([]float32, rows), 1, rows)
	c := openTensors(t, fp8Config(128, 128), tensors{
		"fp8.weight": filled(safetensors.F8E4M3, 0x38, rows, cols), "fp8.weight_scale_inv": fp8Scales, // Ones.
		"mx_blocks": filled(safetensors.U8, 0x22, 1, rows, cols/32, 16), "mx_scales": mxScales, "mx_bias": bias, // Ones.
		"plain": float32s(counting, 1, cols, rows), "plain_bias": bias,
	})
	check := func(want func(row, col int) int) func(Matrix, error) {
		return func(m Matrix, err error) {
			require.NoError(t, err)
			part := m.Read()
			for i, got := range part.Weight.Float32s() {
				if want := float32(want(i/cols, i%cols)); got != want {
					require.Equal(t, want, got, "%s, element %d", part.Name, i)
				}
			}
		}
	}
	check(func(row, col int) int { return 1 << (row/128*5 + col/128) })(c.Matrix("fp8", rows, cols, false))
	check(func(row, col int) int { return 1 << ((row*cols + col) / 32 % 16) })(c.Transposed("mx", 0, 1, rows, cols))
	check(func(row, col int) int { return col*rows + row })(c.Transposed("plain", 0, 1, rows, cols))
}

func assertOneLine(t *testing.T, err error, want string) {
	require.ErrorContains(t, err, want)
	assert.Regexp(t, `^\S+model\.safetensors: [^\n]+$`, err.Error())
}

func TestAMalformedFP8LayerIsRefusedInOneLine(t *testing.T) {
	const weight, scales = "f32.weight", "f32.weight_scale_inv"
	last := func(v float64) safetensors.Tensor { return float32s([]float32{1, 1, 1, 1, 1, float32(v)}, 2, 3) }
	for want, changes := range map[string]tensors{
		`"f32.weight" is missing`:                                                {weight: {}},
		`"f32.weight_scale_inv" is missing`:                                      {scales: {}},
		"has type F8_E5M2, but its quantization scheme calls for F8_E4M3":        {weight: filled("F8_E5M2", 0, 11, 27)},
		"has shape [27 11], but config.json implies [11 27]":                     {weight: filled(safetensors.F8E4M3, 0, 27, 11)},
		"has shape [1 2], but config.json implies [2 3], for blocks of 8 by 10":  {scales: filled(safetensors.U8, 127, 1, 2)},
		"has type I8, but its quantization scheme calls for floats or UE8M0":     {scales: filled(safetensors.I8, 1, 2, 3)},
		`"f32.weight_scale_inv" holds -1, but each value must be finite, and at`: {scales: last(-1)},
		"holds +Inf": {scales: last(math.Inf(1))},
		"holds NaN":  {scales: filled(safetensors.F8E8M0, 255, 2, 3)},
	} {
		_, err := openTensors(t, fp8Config(8, 10), oracle(t, changes)).Matrix("f32", 11, 27, false)
		assertOneLine(t, err, want)
	}
}

func TestMalformedMXFP4ExpertsAreRefusedInOneLine(t *testing.T) {
	config := Config{"quant_method": "mxfp4"}
	for want, changes := range map[string]tensors{
		`"packed_blocks" is missing`:                                   {"packed_blocks": {}},
		`"packed_scales" is missing`:                                   {"packed_scales": {}},
		`"packed_bias" is missing`:                                     {"packed_bias": {}},
		"has type I8, but its quantization scheme calls for U8":        {"packed_blocks": filled(safetensors.I8, 0, 2, 5, 2, 16)},
		"has shape [2 5 32], but config.json implies [2 5 2 16]":       {"packed_blocks": filled(safetensors.U8, 0, 2, 5, 32)},
		"has shape [2 5 1], but config.json implies [2 5 2]":           {"packed_scales": filled(safetensors.U8, 0, 2, 5, 1)},
		`"packed_scales" holds 255, which as an MXFP4 scale means NaN`: {"packed_scales": filled(safetensors.U8, 255, 2, 5, 2)},
	} {
		_, err := openTensors(t, config, oracle(t, changes)).Transposed("packed", 1, 2, 5, 64)
		assertOneLine(t, err, want)
	}
	_, err := openTensors(t, config, oracle(t, nil)).Transposed("packed", 1, 2, 5, 65)
	assertOneLine(t, err, "packed has 65 inputs, but MXFP4 packs them in groups of 32")
}

func TestOtherKindsOfFP8AreRefusedByName(t *testing.T) {
	for _, c := range []struct {
		key   string
		value any
		want  string
	}{
		{"weight_block_size", 128.0, `is "128", but must be two positive whole numbers`},
		{"weight_block_size", []any{128.0, 0.0}, `is "[128 0]"`},
		{"weight_block_size", []any{128.0, "x", 128.0}, `is "[128 x 128]"`},
		{"fmt", "e5m2", `fmt "e5m2" in quantization_config is not supported, only "e4m3"`},
		{"fmt", []any{}, `fmt "[]"`},
		{"activation_scheme", "other", `activation_scheme "other"`},
		{"expert_dtype", "fp4", `expert_dtype "fp4"`},
	} {
		config := fp8Config(128, 128)
		config[c.key] = c.value
		assert.ErrorContains(t, config.Check(), c.want)
	}
}

// BenchmarkRead converts a matrix as large as an expert's in DeepSeek-V3. A byte is a weight.
func BenchmarkRead(b *testing.B) {
	const rows, cols = 2048, 7168
	bias, plain := float32s(make([]float32, rows), 1, rows), filled(safetensors.BF16, 0, 2*rows*cols)
	plain.Shape = []uint64{1, cols, rows}
	c := openTensors(b, fp8Config(128, 128), tensors{
		"fp8.weight": filled(safetensors.F8E4M3, 0x38, rows, cols), "fp8.weight_scale_inv": filled(safetensors.U8, 120, rows/128, cols/128),
		"mxfp4_blocks": filled(safetensors.U8, 0x22, 1, rows, cols/32, 16), "mxfp4_scales": filled(safetensors.U8, 120, 1, rows, cols/32),
		"transposed": plain, "mxfp4_bias": bias, "transposed_bias": bias,
	})
	for _, name := range []string{"fp8", "mxfp4", "transposed"} {
		b.Run(name, func(b *testing.B) {
			m, err := c.Matrix(name, rows, cols, false)
			if c.HasStacked(name) {
				m, err = c.Transposed(name, 0, 1, rows, cols)
			}
			require.NoError(b, err)
			b.SetBytes(rows * cols)
			for b.Loop() {
				m.Read()
			}
		})
	}
}

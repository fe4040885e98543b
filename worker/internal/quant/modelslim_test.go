package quant

import (
	"encoding/json"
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

type tensors = map[string]safetensors.Tensor

func column(values ...float32) safetensors.Tensor {
	return safetensors.Tensor{DType: safetensors.F32, Shape: []uint64{uint64(len(values)), 1}, Data: device.NewArray(plugin.Float32, 1, values).Data}
}

func blank(dtype safetensors.DType, rows, cols uint64) safetensors.Tensor {
	return safetensors.Tensor{DType: dtype, Shape: []uint64{rows, cols}, Data: make([]byte, rows*cols)}
}

// openW4A8 opens a checkpoint of one layer, "up", with 4 outputs and 9 inputs. A
// change without Data removes the tensor.
func openW4A8(t *testing.T, changes tensors) *Checkpoint {
	all := tensors{
		"up.weight": {DType: safetensors.I8, Shape: []uint64{2, 9}, Data: []byte{
			0x80, 0x91, 0xa2, 0xb3, 0xc4, 0xd5, 0xe6, 0xf7, 0x78,
			0x08, 0x19, 0x2a, 0x3b, 0x4c, 0x5d, 0x6e, 0x7f, 0x87,
		}},
		"up.weight_scale":  column(1, 2, 3, 4),
		"up.weight_offset": column(0, 0, 0, 0),
		"up.scale_bias":    column(160, -464, -696, 640),
	}
	for name, tensor := range changes {
		if all[name] = tensor; tensor.Data == nil {
			delete(all, name)
		}
	}
	description, err := json.Marshal(map[string]any{"version": "1.0.0", "group_size": 0, "up.weight": "W4A8_DYNAMIC"})
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, descriptionFile), description, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "quant_model_weights.safetensors"), safetensors.Encode(all), 0o600))
	c, err := Open(dir, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

func TestW4A8WeightsAreUnpackedToAByteEach(t *testing.T) {
	c := openW4A8(t, tensors{"up.bias": {DType: safetensors.F32, Shape: []uint64{4}, Data: column(5, 6, 7, 8).Data}})
	m, err := c.Matrix("up", 4, 9, false)
	require.NoError(t, err)
	require.NoError(t, c.CheckUsed())
	assert.Equal(t, Form{Bits: 4}, m.Form)

	want := &device.Int8Weight{Rows: 4, Cols: 9, Scales: []float32{1, 2, 3, 4}, Bits: 4}
	for _, v := range []int8{
		0, 1, 2, 3, 4, 5, 6, 7, -8,
		-8, -7, -6, -5, -4, -3, -2, -1, 7,
		-8, -7, -6, -5, -4, -3, -2, -1, 7,
		0, 1, 2, 3, 4, 5, 6, 7, -8,
	} {
		want.Data = append(want.Data, byte(v))
	}
	assert.Equal(t, want, m.Read().Int8)
	assert.Equal(t, want, m.Read().Int8, "a second read")
	assert.Equal(t, []float32{5, 6, 7, 8}, m.Read().Bias.Float32s())
}

func TestAMalformedW4A8LayerIsRefusedInOneLine(t *testing.T) {
	for name, c := range map[string]struct {
		changes tensors
		rows    int
		want    string
	}{
		"no weight":      {tensors{"up.weight": {}}, 4, `tensor "up.weight" is missing`},
		"not packed":     {tensors{"up.weight": blank(safetensors.I8, 4, 9)}, 4, `"up.weight" has a byte for each weight, but W4A8_DYNAMIC calls for two`},
		"transposed":     {tensors{"up.weight": blank(safetensors.I8, 9, 2)}, 4, "has shape [9 2], but config.json implies [2 9], with two 4-bit weights in a byte"},
		"unsigned":       {tensors{"up.weight": blank("U8", 2, 9)}, 4, "has type U8, but its quantization scheme calls for I8"},
		"odd outputs":    {nil, 5, "up has 5 outputs, but W4A8_DYNAMIC packs them in pairs"},
		"groups":         {tensors{"up.weight_scale_second": column(1, 1, 1, 1)}, 4, `"up.weight_scale_second" has a scale per group of inputs`},
		"no scales":      {tensors{"up.weight_scale": {}}, 4, `tensor "up.weight_scale" is missing`},
		"too few scales": {tensors{"up.weight_scale": column(1, 2)}, 4, `"up.weight_scale" has shape [2 1], but config.json implies [4]`},
		"a scale of NaN": {tensors{"up.weight_scale": column(1, 2, 3, float32(math.NaN()))}, 4, `"up.weight_scale" holds NaN`},
		"asymmetric":     {tensors{"up.weight_offset": column(0, 0, 0, 1)}, 4, "asymmetric weights are not supported"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := openW4A8(t, c.changes).Matrix("up", c.rows, 9, false)
			require.ErrorContains(t, err, c.want)
			assert.Regexp(t, `^\S+quant_model_weights\.safetensors: [^\n]+$`, err.Error())
		})
	}
}

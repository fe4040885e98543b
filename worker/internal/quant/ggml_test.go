package quant

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/safetensors"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

func TestEachGGMLTypeEqualsThePythonPackage(t *testing.T) {
	file, err := checkpoint.OpenFiles("../../../testdata/gguf/blocks.safetensors")
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	for kind := range ggmlLayouts {
		weights, bytes := kind.Block()
		blocks := map[int]int{32: 4, 256: 2}[weights]
		stored, err := file.Take(kind.String())
		require.NoError(t, err)
		data, err := stored.Bytes(safetensors.U8, 2, blocks*bytes)
		require.NoError(t, err)
		want, err := file.Floats(kind.String()+".want", 2, blocks*weights)
		require.NoError(t, err)

		q := ggmlWeight(kind, 2, want.Cols, func(row int) []byte { return data[row*blocks*bytes:][:blocks*bytes] })
		assert.Equal(t, want.Float32s(), q.Dequantize(plugin.Float32).Float32s(), kind)
		codes := make([]int8, q.Cols)
		q.ReadRow(0, codes, make([]float32, q.Groups()), make([]float32, q.Groups()))
		for _, code := range codes {
			require.Contains(t, []int8{0, -1}, code>>(q.Bits-1), "%s has a code beyond its bits", kind)
		}
	}
	assert.NoError(t, file.CheckUsed())
}

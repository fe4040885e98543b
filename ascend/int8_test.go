//go:build linux && cgo

package ascend

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// int8Tolerance depends on whether the device rounds where NumPy did. If so, the
// mean is held below the 0.024 to 0.044 by which quantizing moves the fixtures. If
// not, inputs fall on other int8 steps, and the error is as large as that.
func int8Tolerance(m fixture.Model, cfg plugin.Config) tolerance {
	if string(cfg.DType) == m.DType && cfg.TensorParallelSize == 1 {
		return tolerance{0.1, 0.02}
	}
	return tolerance{0.25, 0.06}
}

func TestModelSlimCheckpointsMatchNumPy(t *testing.T) {
	for name, sizes := range map[string][]int{"static": {1, 4}, "dynamic": {1, 2}, "mixed": {1, 2, 4}} {
		for _, ranks := range lastIfShort(sizes...) {
			for _, dtype := range lastIfShort(plugin.Float16, plugin.BFloat16) {
				t.Run(fmt.Sprint(name, "/", ranks, "/", dtype), func(t *testing.T) {
					useSim(t)
					m := fixture.ModelSlim(t, name)
					w := startWorker(t, plugin.Config{ModelDir: m.Dir, DType: dtype, TensorParallelSize: ranks, NumBlocks: 2, MaxModelLen: 128})
					checkPrompts(t, w, m.Prompts, int8Tolerance(m, w.cfg))
					assert.Equal(t, name != "dynamic", simtest.Counter("aclnnQuantize") > 0)
					assert.Equal(t, name != "static", simtest.Counter("aclnnDynamicQuant") > 0)
				})
			}
		}
	}
}

// The dynamic fixture is qwen2, rounded by the same rule.
func TestQuantizingAtLoadMatchesNumPy(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			useSim(t)
			w := startWorker(t, plugin.Config{
				ModelDir: fixture.Load(t, "qwen2").Dir, Quantization: schemeInt8, TensorParallelSize: ranks, NumBlocks: 2, MaxModelLen: 128,
			})
			m := fixture.ModelSlim(t, "dynamic")
			checkPrompts(t, w, m.Prompts, int8Tolerance(m, w.cfg))
			assert.Zero(t, simtest.Counter("aclnnAddmm"))
			assert.Equal(t, simtest.Counter("aclnnDynamicQuant")+simtest.Counter("aclnnAddRmsNormDynamicQuant"),
				simtest.Counter("aclnnQuantMatmulWeightNz"), "each matmul rounds its input once")
		})
	}
}

func TestRowsAreScaledTo127(t *testing.T) {
	w := quantizeRows(array(3, []float32{1, -254, 5, 0, 0, 0, 3, float32(math.NaN()), 0}))
	assert.Equal(t, []byte{0, 0x81, 2, 0, 0, 0, 0, 0, 0}, w.Data)
	assert.Equal(t, []float32{2, 0}, w.Scales[:2])
	assert.True(t, math.IsNaN(float64(w.Scales[2])))
}

func TestInt8HalvesTheLayersMemory(t *testing.T) {
	dir, whole := wideLlama(t)
	const vocabulary = 2 * 2001 * 256 * 2
	bytes := weightMemory(t, plugin.Config{ModelDir: dir, Quantization: schemeInt8, TensorParallelSize: 2})
	assert.InEpsilon(t, (vocabulary+(whole-vocabulary)/2)/2, bytes[0], 0.05)
}

func TestW8A8StepsReplayAndAllocateNothing(t *testing.T) {
	cfg := llama(t, 3, 6)
	cfg.ModelDir, cfg.TensorParallelSize = fixture.ModelSlim(t, "mixed").Dir, 2
	var mallocs int64
	w := againstEager(t, cfg, func(w *workload) {
		mallocs = simtest.Counter("aclrtMalloc")
		for i := range 3 {
			w.add(sequence{prompt: prompt(i, 2+60*i), joins: 2 * i, length: 9})
		}
	})
	assert.Equal(t, w.states["DecodeOnly"], w.counters["graph_replays"])
	assert.Equal(t, mallocs, simtest.Counter("aclrtMalloc"))
}

func TestALayerTooWideForTheInt8MatmulIsRefusedByName(t *testing.T) {
	_, err := openSim(t, plugin.BFloat16).NewInt8Linear(device.LinearSpec{
		Parts: []device.LinearPart{{Name: "down", Int8: &device.Int8Weight{Rows: 1, Cols: 65536}}},
	})
	assert.ErrorContains(t, err, "down: it has 65536 inputs, and Ascend's int8 matmul takes 65535 at most")
}

func TestTheSchemeMustSuitTheCheckpoint(t *testing.T) {
	useSim(t)
	plain, slim := fixture.Load(t, "llama").Dir, fixture.ModelSlim(t, "mixed").Dir
	for _, c := range []struct{ dir, scheme, refusal string }{
		{slim, "", ""},
		{slim, "ascend", ""},
		{slim, "int8", "--quantization is int8, but ModelSlim has quantized the checkpoint already"},
		{plain, "ascend", "this one has no quant_model_description.json"},
		{plain, "awq", "--quantization is awq; the ascend platform has only ascend, int8 and int4"},
	} {
		setup, err := New("test").Configure(plugin.Config{ModelDir: c.dir, Quantization: c.scheme})
		if c.refusal != "" {
			assert.ErrorIs(t, err, plugin.ErrRefused)
			assert.ErrorContains(t, err, c.refusal)
			continue
		}
		require.NoError(t, err)
		assert.Equal(t, "ascend", setup.Config.Quantization)
		assert.Equal(t, c.scheme == "", len(setup.Changes) == 1, "detection is logged")
	}
}

//go:build linux && cgo

package ascend

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const weightOnlyMatmul = "aclnnWeightQuantBatchMatmulV2"

func TestWeightOnlyCheckpointsMatchTransformers(t *testing.T) {
	for name, sizes := range map[string][]int{"awq": {1, 4}, "gptq": {4, 1, 2}, "compressed-tensors": {2, 1}} {
		for _, ranks := range lastIfShort(sizes...) {
			for _, dtype := range lastIfShort(plugin.BFloat16, plugin.Float16) {
				t.Run(fmt.Sprint(name, "/", ranks, "/", dtype), func(t *testing.T) {
					useSim(t)
					m, within := fixture.WeightOnly(t, name), bfloat16Tolerance
					if m.HasExperts {
						within.worst = math.Inf(1) // A near tie picks another expert.
					}
					if dtype == plugin.Float16 {
						within.mean /= 4
					}
					w := startWorker(t, plugin.Config{ModelDir: m.Dir, DType: dtype, TensorParallelSize: ranks, NumBlocks: 2, MaxModelLen: 128})
					checkPrompts(t, w, m.Prompts, within)
					assert.Positive(t, simtest.Counter(weightOnlyMatmul))
				})
			}
		}
	}
}

func TestWeightOnlyStepsReplayAndAllocateNothing(t *testing.T) {
	cfg := llama(t, 3, 6)
	cfg.ModelDir, cfg.TensorParallelSize, cfg.ExpertParallel = fixture.WeightOnly(t, "gptq").Dir, 2, true
	var mallocs int64
	w := againstEager(t, cfg, func(w *workload) {
		mallocs = simtest.Counter("aclrtMalloc")
		for i := range 3 {
			w.add(sequence{prompt: slices.Repeat([]int32{int32(9 + i), 40}, 1+30*i), joins: 2 * i, length: 9})
		}
	})
	assert.Equal(t, w.states["DecodeOnly"], w.counters["graph_replays"])
	assert.Equal(t, mallocs, simtest.Counter("aclrtMalloc"))
}

func TestTheReportedSizeOfAWeightAllowsForStoredIntegers(t *testing.T) {
	useSim(t)
	for dir, want := range map[string]int{fixture.WeightOnly(t, "awq").Dir: 4, fixture.Load(t, "llama").Dir: 0} {
		setup, err := New("test").Configure(plugin.Config{ModelDir: dir})
		assert.NoError(t, err)
		assert.Equal(t, want, setup.Model.WeightBits)
	}
}

func TestTheDeviceDeclinesWhatCANNDoesNotTake(t *testing.T) {
	d := openSim(t, plugin.Float16)
	part := func(bits, groupSize, rows, cols int, hasOffsets bool) device.LinearPart {
		return device.LinearPart{Quantized: &device.QuantizedWeight{Bits: bits, GroupSize: groupSize, Rows: rows, Cols: cols, HasOffsets: hasOffsets}}
	}
	awq := part(4, 128, 64, 256, true)
	for name, c := range map[string]struct {
		part            device.LinearPart
		linear, experts bool
	}{
		"AWQ":                 {awq, true, false},
		"symmetric 4 bits":    {part(4, 128, 64, 256, false), true, true},
		"8 bits in groups":    {part(8, 32, 63, 256, false), true, false},
		"8 bits by row":       {part(8, 250, 63, 250, true), true, true},
		"groups of 16":        {part(4, 16, 64, 256, false), false, false},
		"outputs in no words": {part(4, 32, 63, 256, false), false, false},
		"a large vocabulary":  {part(4, 32, 65536, 256, false), false, false},
	} {
		assert.Equal(t, c.linear, d.TakesQuantized(device.LinearSpec{Parts: []device.LinearPart{c.part}}), name)
		assert.Equal(t, c.experts, d.TakesQuantizedExperts(device.Expert{Gate: c.part, Up: c.part, Down: c.part}), name)
	}
	unlike := []device.LinearPart{awq, part(4, 64, 64, 256, true)}
	assert.False(t, d.TakesQuantized(device.LinearSpec{Parts: unlike}))
	assert.True(t, d.TakesQuantized(device.LinearSpec{Parts: unlike, Split: true}))
	assert.False(t, d.TakesQuantized(device.LinearSpec{Parts: unlike[:1], Embedding: true}))
	d.scheme = schemeInt8
	assert.False(t, d.TakesQuantized(device.LinearSpec{Parts: unlike[:1]}))
}

// Q4_0 divides by the weight of the largest magnitude over -8.
func TestInt4RoundsMoreFinelyThanQ4_0(t *testing.T) {
	rng, values := rand.New(rand.NewPCG(1, 2)), make([]float32, 64*128)
	for i := range values {
		values[i] = float32(rng.NormFloat64() / 50)
	}
	var ours, plain float64
	got := quantizeGroups(array(128, values), plugin.BFloat16).Dequantize(plugin.Float32).Float32s()
	for i, v := range values {
		group := values[i/32*32:][:32]
		extreme := slices.Max(group)
		if -slices.Min(group) > extreme {
			extreme = slices.Min(group)
		}
		scale := float64(extreme) / -8
		ours += math.Pow(float64(got[i]-v), 2)
		plain += math.Pow(min(math.Round(float64(v)/scale), 7)*scale-float64(v), 2)
	}
	t.Logf("the squared error is %.3f of Q4_0's", ours/plain)
	assert.Less(t, ours, 0.95*plain)

	odd := make([]float32, 3*32)
	odd[33], odd[70] = float32(math.NaN()), 1e-3
	got = quantizeGroups(array(32, odd), plugin.Float32).Dequantize(plugin.Float32).Float32s()
	assert.Equal(t, odd[:32], got[:32])
	assert.True(t, math.IsNaN(float64(got[33])))
	assert.InDeltaSlice(t, odd[64:], got[64:], 1e-9)
}

func TestInt4AtLoadStraysNoFurtherThanA4BitCheckpoint(t *testing.T) {
	for name, base := range map[string]string{"awq": "llama", "gptq": "qwen3-moe"} {
		t.Run(base, func(t *testing.T) {
			useSim(t)
			m, rounded := fixture.Load(t, base), fixture.WeightOnly(t, name).Prompts
			var sum, count float64
			for i, p := range rounded {
				for j, logprob := range p.Logprobs {
					sum, count = sum+math.Abs(float64(logprob-m.Prompts[i].Logprobs[j])), count+1
				}
			}
			t.Logf("the checkpoint strays by %.4f on average", sum/count)
			w := startWorker(t, plugin.Config{ModelDir: m.Dir, Quantization: schemeInt4, TensorParallelSize: 2, NumBlocks: 2, MaxModelLen: 128})
			checkPrompts(t, w, m.Prompts[:len(rounded)], tolerance{math.Inf(1), sum / count})
			assert.Positive(t, simtest.Counter(weightOnlyMatmul))
		})
	}
}

func TestInt4TakesFourAndAHalfBitsWhereTheShapeAllows(t *testing.T) {
	d := openSim(t, plugin.Float16)
	d.scheme = schemeInt4
	for _, c := range []struct {
		cols int
		head bool
		bits float64
	}{{256, false, 4.5}, {250, false, 16}, {256, true, 16}} {
		before := d.arena.used
		_, err := d.NewLinear(device.LinearSpec{Head: c.head, Parts: []device.LinearPart{{Weight: array(c.cols, make([]float32, 512*c.cols))}}})
		assert.NoError(t, err)
		assert.InEpsilon(t, c.bits, float64(8*(d.arena.used-before))/float64(512*c.cols), 0.01)
	}
}

package cpu

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// normal returns numbers whose standard deviation is that of a model's weights.
func normal(n int) []float32 {
	source, values := rand.New(rand.NewPCG(1, 1)), make([]float32, n)
	for i := range values {
		values[i] = float32(source.NormFloat64() * 0.02)
	}
	return values
}

// preferring12Bits gives any set's kernels the default of x86-64.
type preferring12Bits struct{ kernel.Set }

func (preferring12Bits) Prefers() kernel.Quantization { return kernel.Int12 }

func TestTheDefaultIsAnnouncedAndLeavesTheSettingEmpty(t *testing.T) {
	if fastest().Prefers() == kernel.Unquantized {
		t.Skip("this processor keeps the checkpoint's weights")
	}
	for _, c := range []struct {
		isa, quantization string
		dtype             plugin.DType
		bits              int
	}{
		{"", "", plugin.BFloat16, 12}, {"", "", plugin.Float16, 12}, {"", "", plugin.Float32, 32},
		{"", "none", plugin.Float16, 16}, {"", "int4", plugin.Float32, 4}, {"generic", "", plugin.BFloat16, 16},
	} {
		p, cfg := platform{isa: c.isa}, plugin.Config{Threads: 1, DType: c.dtype, Quantization: c.quantization}
		changes, err := p.Configure(&cfg, worker.ModelShape{})
		require.NoError(t, err)
		assert.Equal(t, c.quantization, cfg.Quantization)
		assert.Equal(t, c.bits, p.WeightBitsWith(cfg), "%v", c)
		assert.Equal(t, c.bits == 12, slices.ContainsFunc(changes, func(c plugin.Change) bool { return c.New == "12-bit integers" }), "%v", c)
	}
}

func TestWhatEachSettingMakesOfAMatrix(t *testing.T) {
	const outputs, inputs = 32, 128
	each := func(change func(row, col int) float32) []float32 {
		values := normal(outputs * inputs)
		for i := range values {
			values[i] *= change(i/inputs, i%inputs)
		}
		return values
	}
	where := func(factor float32, is func(row, col int) bool) []float32 {
		return each(func(row, col int) float32 { return map[bool]float32{true: factor, false: 1}[is(row, col)] })
	}
	plain := normal(outputs * inputs)
	for name, c := range map[string]struct {
		quantization string
		head         bool
		weights      []float32
		bits         float64
	}{
		"default":           {"", true, plain, 12.25},
		"rows of all sizes": {"", false, each(func(row, _ int) float32 { return float32(int(1) << (row % 13)) }), 12.25},
		"an unused input":   {"", false, where(0, func(_, col int) bool { return col == 70 }), 12.25},
		"a tiny input":      {"", false, where(0.01, func(_, col int) bool { return col == 70 }), 16},
		"huge weights":      {"", false, where(100, func(row, col int) bool { return col == 3*row }), 16},
		"none":              {"none", false, plain, 16},
		"int4":              {"int4", false, plain, 4.5},
		"int4's head":       {"int4", true, plain, 6.5},
	} {
		d := openAs(t, preferring12Bits{fastest()}, plugin.BFloat16, 1, c.quantization)
		_, err := d.NewLinear(device.LinearSpec{Head: c.head, Parts: []device.LinearPart{{Weight: device.NewArray(plugin.BFloat16, inputs, c.weights)}}})
		require.NoError(t, err)
		assert.EqualValues(t, outputs*inputs*c.bits/8, d.weights.Used(), name)
	}
}

// A step is a power of two, of which a group's largest weight is at least 1,000 unless the
// magnitudes add up to more than 32 times it. A bfloat16 of 128 steps or more is whole steps.
func TestTwelveBitWeightsAreExactUnlessTheyAreSmall(t *testing.T) {
	const outputs, inputs = 19, 150
	weight := device.NewArray(plugin.BFloat16, inputs, normal(outputs*inputs))
	for _, set := range kernel.Available() {
		d := openAs(t, preferring12Bits{set}, plugin.BFloat16, 2, "")
		held := matrix(embedAll(d, newLinear(t, d, false, device.LinearPart{Weight: weight}), outputs, inputs))
		assert.NotEqual(t, weight.Float32s(), held.Data)
		for i := range outputs {
			got := held.Row(i)
			for want := range slices.Chunk(weight.Slice(i, i+1).Float32s(), kernel.GroupInputs) {
				step := max(slices.Max(want), -slices.Min(want)) / 1000
				for k, w := range want {
					if max(w, -w) >= 128*step {
						require.Equal(t, w, got[k])
					}
				}
				requireNear(t, want, got[:len(want)], float64(step)/2)
				got = got[len(want):]
			}
		}
	}
}

// Q4_0 gives a group's weight of the largest magnitude the code -8, and rounds the others.
func TestInt4IsCloserThanQ4_0(t *testing.T) {
	const outputs, inputs = 35, 160
	weights := device.NewArray(plugin.BFloat16, inputs, normal(outputs*inputs)).Float32s()
	var bound float64
	for group := range slices.Chunk(weights, 32) {
		scale := float64(slices.MaxFunc(group, func(a, b float32) int { return int(1e9 * (a*a - b*b)) })) / -8
		for _, w := range group {
			bound += math.Pow(min(math.Round(float64(w)/scale), 7)*scale-float64(w), 2)
		}
	}
	for _, set := range kernel.Available() {
		for _, dtype := range floatTypes() {
			d, squares := openAs(t, set, plugin.BFloat16, 2, "int4"), 0.0
			l := newLinear(t, d, false, device.LinearPart{Weight: device.NewArray(dtype, inputs, weights)})
			for i, got := range elements(embedAll(d, l, outputs, inputs)) {
				squares += math.Pow(float64(got-weights[i]), 2)
			}
			assert.Less(t, squares, 0.95*bound, "%s, %s", set.Name(), dtype)
		}
	}
}

func TestInt4KeepsZerosAndPassesOnANaN(t *testing.T) {
	for _, set := range kernel.Available() {
		d, weights := openAs(t, set, plugin.BFloat16, 1, "int4"), make([]float32, 2*40)
		weights[45] = float32(math.NaN())
		out := blank(1, 2)
		d.Linear([]device.Tensor{out}, tensor(40, random(1, 40)...), newLinear(t, d, false, device.LinearPart{Weight: device.NewArray(plugin.Float32, 40, weights)}))
		assert.Zero(t, elements(out)[0], set.Name())
		assert.True(t, math.IsNaN(float64(elements(out)[1])), set.Name())
	}
}

// The shapes are those of a layer of SmolLM2-135M, and of a tied head with a 48th of its rows.
// A Q4_0 block holds 32 weights in 18 bytes. A file's head is Q6_K, with 256 in 210 bytes, or larger.
func TestInt4TakesNoMoreBytesThanQ4_0(t *testing.T) {
	const hidden, kv, inner, vocabulary = 576, 192, 1536, 1024
	d := openAs(t, fastest(), plugin.BFloat16, 2, "int4")
	load := func(head bool, outputs, inputs int) int64 {
		before, err := d.Memory()
		require.NoError(t, err)
		weight := device.Array{DType: plugin.BFloat16, Rows: outputs, Cols: inputs, Data: make([]byte, 2*outputs*inputs)}
		_, err = d.NewLinear(device.LinearSpec{Head: head, Embedding: head, Parts: []device.LinearPart{{Weight: weight}}})
		require.NoError(t, err)
		after, err := d.Memory()
		require.NoError(t, err)
		return after.Weights - before.Weights
	}
	layer := load(false, hidden+2*kv, hidden) + load(false, hidden, hidden) + load(false, 2*inner, hidden) + load(false, hidden, inner)
	assert.EqualValues(t, 3_538_944/32*18, layer)
	assert.LessOrEqual(t, load(true, vocabulary, hidden), int64(vocabulary*hidden/256*210))
}

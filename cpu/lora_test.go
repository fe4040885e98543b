package cpu

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// randomAdapter gives each of the spec's parts its rank, which may be zero.
func randomAdapter(seed uint64, dtype plugin.DType, spec device.LowRankSpec, ranks ...int) []device.LowRankPart {
	parts := make([]device.LowRankPart, len(ranks))
	for i, rank := range ranks {
		if seed := 100*seed + 2*uint64(i); rank > 0 {
			parts[i] = device.LowRankPart{
				A: device.NewArray(dtype, spec.Inputs, random(seed, rank*spec.Inputs)),
				B: device.NewArray(dtype, rank, random(seed+1, spec.Outputs[i]*rank)), Scale: 0.3 / float32(rank),
			}
		}
	}
	return parts
}

func newLowRank(t require.TestingT, d device.LoRA, spec device.LowRankSpec, adapters ...[]device.LowRankPart) device.LowRank {
	w, err := d.NewLowRank(spec)
	require.NoError(t, err)
	for slot, parts := range adapters {
		require.NoError(t, d.SetLowRank(w, slot, parts))
	}
	return w
}

// randomResults stands in for what Linear leaves.
func randomResults(spec device.LowRankSpec, rows int) (out []device.Tensor) {
	total := 0
	for i, cols := range spec.Outputs {
		out, total = append(out, tensor(cols, random(uint64(i), rows*cols)...)), total+cols
	}
	if spec.Split {
		return out
	}
	return []device.Tensor{tensor(total, random(0, rows*total)...)}
}

func TestLowRankUpdatesMatchTheirDefinitionAndTheirSoloBits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set, dtype := rapid.SampledFrom(kernel.Available()).Draw(t, "set"), rapid.SampledFrom(floatTypes()).Draw(t, "dtype")
		widths := rapid.SampledFrom([]int{1, 16, 23, 64, 112})
		spec := device.LowRankSpec{
			Slots: 4, Rank: 70, Inputs: widths.Draw(t, "inputs"), Outputs: rapid.SliceOfN(widths, 1, 3).Draw(t, "outputs"),
			Split: rapid.Bool().Draw(t, "split"), MaxTokens: 400,
		}
		// The last slot stays empty. The adapters' type is the device's, so none is rounded.
		var adapters [3][]device.LowRankPart
		ranks := rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 8, 16, 17, 70}), len(spec.Outputs), len(spec.Outputs))
		for i := range adapters {
			adapters[i] = randomAdapter(uint64(i), dtype, spec, ranks.Draw(t, "ranks")...)
		}
		var slots []int32
		for _, slot := range rapid.SliceOfN(rapid.Int32Range(device.NoSlot, 3), 1, 8).Draw(t, "slots") {
			slots = append(slots, slices.Repeat([]int32{slot}, rapid.SampledFrom([]int{1, 1, 2, 7, 50}).Draw(t, "run"))...)
		}
		x := tensor(spec.Inputs, random(9, len(slots)*spec.Inputs)...)
		run := func(d device.LoRA) []device.Tensor {
			// What a slot held before must leave no trace.
			w := newLowRank(t, d, spec, randomAdapter(7, dtype, spec, slices.Repeat([]int{20}, len(spec.Outputs))...), adapters[1], adapters[2])
			require.NoError(t, d.SetLowRank(w, 0, adapters[0]))
			out := randomResults(spec, x.Rows)
			d.ChooseSlots(slots)
			d.AddLowRank(out, x, w)
			return out
		}
		d := open(t, set, dtype, rapid.IntRange(1, 4).Draw(t, "threads"))
		got := run(d)
		for i, want := range run(portable.New(d)) {
			requireNear(t, elements(want), elements(got[i]), 1e-5)
		}

		// Alone, an adapter sits in the only slot, which is no larger than it needs.
		alone := randomResults(spec, x.Rows)
		for slot, parts := range adapters {
			solo, tight := open(t, set, dtype, 1), spec
			tight.Slots, tight.Rank = 1, max(1, slices.MaxFunc(parts, func(a, b device.LowRankPart) int { return a.A.Rows - b.A.Rows }).A.Rows)
			w := newLowRank(t, solo, tight, parts)
			solo.ChooseSlots([]int32{0})
			for row := range slots {
				if int(slots[row]) == slot {
					var out []device.Tensor
					for _, part := range alone {
						out = append(out, part.Slice(row, row+1))
					}
					solo.AddLowRank(out, x.Slice(row, row+1), w)
				}
			}
		}
		for i := range alone {
			requireSameBits(t, elements(alone[i]), elements(got[i]))
		}
	})
}

func TestAdaptersKeepElevenBitsAtAnyMagnitude(t *testing.T) {
	// float16 itself holds neither 2⁻⁴⁰ nor 2³⁰. The last bit of fine is the twelfth.
	const coarse, fine = 1 + 0x1p-10, 1 + 0x1p-11
	part := device.LowRankPart{
		A: device.NewArray(plugin.Float32, 1, []float32{0x1p30}),
		B: device.NewArray(plugin.Float32, 1, []float32{coarse * 0x1p-40, coarse * 0x1p-60, fine * 0x1p-40}), Scale: 0x1p10,
	}
	for dtype, last := range map[plugin.DType]float32{plugin.BFloat16: 1, plugin.Float32: fine} {
		d, out := open(t, fastest(), dtype, 1), tensor(3, 0, 0, 0)
		w := newLowRank(t, d, device.LowRankSpec{Slots: 1, Rank: 1, Inputs: 1, Outputs: []int{3}, MaxTokens: 1}, []device.LowRankPart{part})
		d.ChooseSlots([]int32{0})
		d.AddLowRank([]device.Tensor{out}, tensor(1, 1), w)
		assert.Equal(t, []float32{coarse, coarse * 0x1p-20, last}, elements(out), dtype)
	}
}

func TestBadAdaptersAndSlotsAreRefused(t *testing.T) {
	d, spec := open(t, fastest(), plugin.BFloat16, 1), device.LowRankSpec{Slots: 2, Rank: 4, Inputs: 8, Outputs: []int{16}, MaxTokens: 2}
	w := newLowRank(t, d, spec)
	assert.EqualError(t, d.SetLowRank(w, 2, nil), "LoRA slot 2 is outside 0 to 1")
	assert.EqualError(t, d.SetLowRank(w, 0, nil), "the adapter has 0 parts, but the layer has 1")
	assert.EqualError(t, d.SetLowRank(w, 0, randomAdapter(1, plugin.Float32, spec, 5)),
		"the adapter's A is 5×8 and its B is 16×5, but the layer has 8 inputs, 16 outputs and a rank of at most 4")
	d.ChooseSlots([]int32{device.NoSlot, 2})
	assert.EqualError(t, d.Sync(), "LoRA slot 2 is outside 0 to 1")

	d.available, spec.Slots = 1<<20, 2000
	_, err := d.NewLowRank(spec)
	assert.ErrorContains(t, err, "2000 LoRA slots of rank 4: the weights need at least 2 MiB")
}

func TestAStepWithAdaptersAllocatesNothing(t *testing.T) {
	d, spec := open(t, fastest(), plugin.BFloat16, 2), device.LowRankSpec{Slots: 2, Rank: 8, Inputs: 64, Outputs: []int{64, 20}, MaxTokens: 98}
	adapter := randomAdapter(1, plugin.Float32, spec, 8, 8)
	w, out, x := newLowRank(t, d, spec, adapter, adapter), randomResults(spec, 98), tensor(64, random(1, 98*64)...)
	// The first run is a warm-up, which is not counted.
	steps := [][]int32{slices.Repeat([]int32{device.NoSlot}, 98), slices.Repeat([]int32{0, 1}, 49)}
	assert.Zero(t, testing.AllocsPerRun(1, func() {
		d.ChooseSlots(steps[0])
		d.AddLowRank(out, x, w)
		steps = steps[1:]
	}))
}

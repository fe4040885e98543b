package cpu

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func newLinear(t require.TestingT, d *dev, split bool, parts ...device.LinearPart) device.Linear {
	l, err := d.NewLinear(device.LinearSpec{Parts: parts, Split: split})
	require.NoError(t, err)
	return l
}

func randomPart(seed uint64, outputs, inputs int, bias bool) device.LinearPart {
	part := device.LinearPart{Weight: device.NewArray(plugin.Float32, inputs, random(seed, outputs*inputs))}
	if bias {
		part.Bias = device.NewArray(plugin.Float16, outputs, random(seed+1, outputs))
	}
	return part
}

// product returns one row's x·Wᵀ + b in float64, with W rounded to dtype.
func product(x []float32, part device.LinearPart, dtype plugin.DType) []float32 {
	weights, out := part.Weight.As(dtype).Float32s(), make([]float32, part.Weight.Rows)
	copy(out, part.Bias.Float32s())
	for j := range out {
		sum := float64(out[j])
		for k, v := range x {
			sum += float64(v) * float64(weights[j*len(x)+k])
		}
		out[j] = float32(sum)
	}
	return out
}

func TestLinearMatchesFloat64(t *testing.T) {
	for _, set := range kernel.Available() {
		for _, dtype := range floatTypes() {
			t.Run(fmt.Sprint(set.Name(), "/", dtype), func(t *testing.T) {
				d := open(t, set, dtype, 2)
				for _, shape := range []struct{ rows, inputs int }{{1, 1}, {1, 515}, {7, 70}, {50, 5}} {
					a, b := randomPart(1, 83, shape.inputs, true), randomPart(3, 5, shape.inputs, false)
					x := tensor(shape.inputs, random(5, shape.rows*shape.inputs)...)
					joined, outA, outB := blank(shape.rows, 88), blank(shape.rows, 83), blank(shape.rows, 5)
					d.Linear([]device.Tensor{joined}, x, newLinear(t, d, false, a, b))
					d.Linear([]device.Tensor{outA, outB}, x, newLinear(t, d, true, a, b))
					for i := range shape.rows {
						wantA, wantB := product(matrix(x).Row(i), a, dtype), product(matrix(x).Row(i), b, dtype)
						requireNear(t, wantA, matrix(outA).Row(i), 5e-5)
						requireNear(t, wantB, matrix(outB).Row(i), 5e-5)
						requireNear(t, append(wantA, wantB...), matrix(joined).Row(i), 5e-5)
					}
				}
			})
		}
	}
}

func TestEmbedReadsTheWeightsThatLinearUses(t *testing.T) {
	for _, dtype := range floatTypes() {
		d, part := open(t, fastest(), dtype, 1), randomPart(1, 37, 11, false)
		out := embedAll(d, newLinear(t, d, false, part), 37, 11)
		requireSameBits(t, part.Weight.As(dtype).Float32s(), elements(out))
	}
}

// With a panel to a task, two workers take panels 0-1 and 2-3 of the first layer,
// and 0-2 and 3-5 of the second.
func TestAWorkerPrefetchesItsOwnNextWeights(t *testing.T) {
	const inputs, panel = 1024, taskBytes
	sets := kernel.Available()
	d := open(t, sets[len(sets)-1], plugin.Float32, 2)
	first := newLinear(t, d, false, randomPart(1, 16, inputs, false), randomPart(2, 48, inputs, false)).(*linear)
	second := newLinear(t, d, false, randomPart(3, 96, inputs, false)).(*linear)
	x := tensor(inputs, random(4, inputs)...)
	d.Linear([]device.Tensor{blank(1, 64)}, x, first)
	d.Linear([]device.Tensor{blank(1, 96)}, x, second)
	d.Linear([]device.Tensor{blank(1, 64)}, x, first)

	own, following := first.parts[1].weight.Data, second.parts[0].weight.Data
	for task, want := range []*byte{&own[0], &following[0], &own[2*panel], &following[3*panel]} {
		assert.Same(t, want, &d.matmul.next(task/2, task)[0], "task %d", task)
	}
}

func TestLinearRowsHaveTheBitsOfASoloRun(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set := rapid.SampledFrom(kernel.Available()).Draw(t, "set")
		dtype := rapid.SampledFrom(floatTypes()).Draw(t, "dtype")
		quantization := rapid.SampledFrom(weightForms()).Draw(t, "quantization")
		rows := rapid.IntRange(1, 110).Draw(t, "rows")
		inputs := rapid.SampledFrom([]int{1, 3, 16, 33, 64, 70, 301}).Draw(t, "inputs")
		outputs := rapid.IntRange(1, 150).Draw(t, "outputs")
		if set.Name() == "generic" { // It is slow under the race detector.
			inputs, outputs = min(inputs, 33), min(outputs, 20)
		}
		seed := rapid.Uint64().Draw(t, "seed")
		part := randomPart(seed, outputs, inputs, rapid.Bool().Draw(t, "bias"))
		x, together, alone := tensor(inputs, random(seed+2, rows*inputs)...), blank(rows, outputs), blank(rows, outputs)

		d := openAs(t, set, dtype, rapid.IntRange(1, 4).Draw(t, "threads"), quantization)
		d.Linear([]device.Tensor{together}, x, newLinear(t, d, false, part))
		solo := openAs(t, set, dtype, 1, quantization)
		w := newLinear(t, solo, false, part)
		for i := range rows {
			solo.Linear([]device.Tensor{alone.Slice(i, i+1)}, x.Slice(i, i+1), w)
		}
		requireSameBits(t, elements(alone), elements(together))
	})
}

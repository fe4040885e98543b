package cpu

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// embedAll returns the weights that a layer holds, a row per output.
func embedAll(d *dev, l device.Linear, outputs, inputs int) device.Tensor {
	tokens, out := make([]int32, outputs), blank(outputs, inputs)
	for i := range tokens {
		tokens[i] = int32(i)
	}
	d.Embed(out, l, index(tokens...))
	return out
}

func TestInt8WeightsAreWithinHalfAStepOfTheirGroup(t *testing.T) {
	const outputs, inputs = 19, 150
	values := random(1, outputs*inputs)
	for i := range values {
		values[i] *= []float32{1, 0, 300}[(i/inputs+i%inputs/kernel.GroupInputs)%3]
	}
	for _, set := range kernel.Available() {
		for _, dtype := range floatTypes() {
			d, weight := openAs(t, set, plugin.BFloat16, 2, "int8"), device.NewArray(dtype, inputs, values)
			held := matrix(embedAll(d, newLinear(t, d, false, device.LinearPart{Weight: weight}), outputs, inputs))
			for i := range outputs {
				got := held.Row(i)
				for want := range slices.Chunk(weight.Slice(i, i+1).Float32s(), kernel.GroupInputs) {
					step := max(slices.Max(want), -slices.Min(want)) / 126
					requireNear(t, want, got[:len(want)], 0.5001*float64(step))
					got = got[len(want):]
				}
			}
		}
	}
}

// Magnitudes of up to 1 add up to 64 at most, so a step is 2⁻⁹ or finer, and that
// of a bfloat16 from 0.25 up is a multiple of it.
func TestInt16WeightsAreExactUnlessTheyAreSmall(t *testing.T) {
	const outputs, inputs = 19, 150
	weight := device.NewArray(plugin.BFloat16, inputs, random(1, outputs*inputs))
	for _, set := range kernel.Available() {
		d := openAs(t, set, plugin.BFloat16, 2, "int16")
		held := elements(embedAll(d, newLinear(t, d, false, device.LinearPart{Weight: weight}), outputs, inputs))
		requireNear(t, weight.Float32s(), held, 0x1p-10)
		for i, want := range weight.Float32s() {
			if max(want, -want) >= 0.25 {
				require.Equal(t, want, held[i])
			}
		}
	}
}

// Equal activations all become 32,767, which makes the integer sum as large as it gets.
func TestInt16SumsNeverOverflow(t *testing.T) {
	const n = kernel.GroupInputs
	for _, set := range kernel.Available() {
		d := openAs(t, set, plugin.Float32, 1, "int16")
		for _, count := range []int{1, 2, 3, n} {
			// Through a whole power of two, to meet every fit of the scale.
			const outputs = 512
			weights, out := make([]float32, outputs*n), blank(1, outputs)
			for i := range weights {
				if i%n < count {
					weights[i] = 1 + float32(i/n)/outputs
				}
			}
			l := newLinear(t, d, false, device.LinearPart{Weight: device.NewArray(plugin.Float32, n, weights)})
			d.Linear([]device.Tensor{out}, tensor(n, slices.Repeat([]float32{1}, n)...), l)
			for i, got := range elements(out) {
				require.InEpsilon(t, float32(count)*weights[i*n], got, 1e-3, "%s, %d weights", set.Name(), count)
			}
		}
	}
}

// eachQuantized runs a test on a device of every set, and of every quantization that has int16s for activations.
func eachQuantized(t *testing.T, run func(t *testing.T, d *dev)) {
	for _, set := range kernel.Available() {
		for _, quantization := range []string{"", "int8", "int16"} {
			t.Run(set.Name()+"/"+quantization, func(t *testing.T) { run(t, openAs(t, set, plugin.BFloat16, 2, quantization)) })
		}
	}
}

// An activation is off by 2⁻¹⁶ of its group's largest at most, so the errors of
// 515 of them come to about 1e-4.
func TestQuantizedLinearMultipliesByTheWeightsThatEmbedReads(t *testing.T) {
	eachQuantized(t, func(t *testing.T, d *dev) {
		for _, shape := range []struct{ rows, inputs int }{{1, 1}, {1, 515}, {3, 128}, {7, 70}, {50, 5}} {
			t.Run(fmt.Sprint(shape), func(t *testing.T) {
				part := randomPart(1, 83, shape.inputs, true)
				l, x, out := newLinear(t, d, false, part), tensor(shape.inputs, random(5, shape.rows*shape.inputs)...), blank(shape.rows, 83)
				d.Linear([]device.Tensor{out}, x, l)
				part.Weight = device.NewArray(plugin.Float32, shape.inputs, elements(embedAll(d, l, 83, shape.inputs)))
				for i := range shape.rows {
					requireNear(t, product(matrix(x).Row(i), part, plugin.Float32), matrix(out).Row(i), 5e-4)
				}
			})
		}
	})
}

func TestQuantizedLinearAtTheExtremes(t *testing.T) {
	const n = kernel.GroupInputs
	repeat := func(v float32, count int) []float32 { return slices.Repeat([]float32{v}, count) }
	nan := float32(math.NaN())
	eachQuantized(t, func(t *testing.T, d *dev) {
		dot := func(w, x []float32) float64 {
			out := blank(1, 1)
			l := newLinear(t, d, false, device.LinearPart{Weight: device.NewArray(plugin.Float32, len(w), w)})
			d.Linear([]device.Tensor{out}, tensor(len(x), x...), l)
			return float64(elements(out)[0])
		}
		assert.InEpsilon(t, -126*3*n, dot(repeat(126, n), repeat(-3, n)), 1e-6, "the largest sum fits")
		assert.InEpsilon(t, 126*(n-1), dot(append(repeat(126, n-1), 0), append(repeat(1, n-1), 1000)), 0.01, "small activations survive an outlier")
		assert.Zero(t, dot(repeat(0, n), repeat(1, n)))
		assert.Zero(t, dot(repeat(1, n), repeat(0, n)))
		assert.True(t, math.IsNaN(dot(repeat(1, 3), []float32{1, nan, 1})))
		assert.True(t, math.IsNaN(dot([]float32{1, nan, 1}, repeat(1, 3))))
	})
}

func TestInt8WeightsTakeAQuarterBitMoreThanEight(t *testing.T) {
	d := openAs(t, fastest(), plugin.BFloat16, 1, "int8")
	d.available = 1 << 20
	part := device.LinearPart{Name: "lm_head", Weight: device.NewArray(plugin.Float32, 1024, make([]float32, 512*1024))}
	newLinear(t, d, false, part)
	assert.EqualValues(t, 512*1024*8.25/8, d.weights.Used())

	_, err := d.NewLinear(device.LinearSpec{Parts: []device.LinearPart{part}})
	assert.ErrorContains(t, err, "the weights need at least 2 MiB as int8")
}

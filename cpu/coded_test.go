package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// form describes quantized weights. A group of zero is a whole row.
type form struct {
	bits, group int
	offsets     bool
}

func forms() (all []form) {
	for bits := 2; bits <= 8; bits++ {
		for _, group := range []int{16, 32, 48, 96, 0} {
			all = append(all, form{bits, group, false}, form{bits, group, true})
		}
	}
	return all
}

// random returns weights of up to about 1, whose scales and offsets are exact in float16.
func (f form) random(seed uint64, rows, cols int) device.LinearPart {
	q := &device.QuantizedWeight{Bits: f.bits, GroupSize: f.group, HasOffsets: f.offsets, Rows: rows, Cols: cols}
	if f.group == 0 {
		q.GroupSize = cols
	}
	q.ReadRow = func(row int, codes []int8, scales, offsets []float32) {
		source := rand.NewPCG(seed, uint64(row))
		for i := range codes {
			codes[i] = int8(source.Uint64()) >> (8 - f.bits)
		}
		for i := range scales {
			scales[i] = float32(int8(source.Uint64())) / float32(int(64)<<f.bits)
			if f.offsets {
				offsets[i] = float32(int8(source.Uint64())) / 256
			}
		}
	}
	return device.LinearPart{Quantized: q}
}

// inputs returns a number of inputs that suits the form, and where it can, no whole blocks.
func (f form) inputs() int {
	if f.group == 0 {
		return 70
	}
	return 3 * f.group
}

func asFloats(p device.LinearPart) device.LinearPart {
	return device.LinearPart{Weight: p.Quantized.Dequantize(plugin.Float32), Bias: p.Bias}
}

// exactActivations returns activations that lose nothing as bytes, nor much as int16s: every 16
// are whole multiples of a power of two, up to 127 times it, and every 32 share that power.
func exactActivations(seed uint64, rows, cols int) device.Tensor {
	values := random(seed, rows*cols)
	for i, v := range values {
		k := i % cols
		if k%16 == 0 {
			v = float32(math.Copysign(1, float64(v)))
		}
		values[i] = float32(math.Round(float64(v)*127)) / float32(int(128)<<((k/32+i/cols)%3))
	}
	return tensor(cols, values...)
}

func TestStoredQuantizedWeightsMatchFloat64(t *testing.T) {
	const outputs = 7*kernel.PanelCols + 3
	for _, set := range kernel.Available() {
		d := open(t, set, plugin.BFloat16, 2)
		for _, f := range forms() {
			t.Run(fmt.Sprint(set.Name(), f), func(t *testing.T) {
				part, inputs := f.random(1, outputs, f.inputs()), f.inputs()
				part.Bias = device.NewArray(plugin.Float16, outputs, random(2, outputs))
				require.True(t, d.TakesQuantized(device.LinearSpec{Parts: []device.LinearPart{part}}))
				l, floats := newLinear(t, d, false, part), asFloats(part)
				requireNear(t, floats.Weight.Float32s(), elements(embedAll(d, l, outputs, inputs)), 0)

				x, want := exactActivations(3, 9, inputs), []float32(nil)
				for i := range x.Rows {
					want = append(want, product(matrix(x).Row(i), floats, plugin.Float32)...)
				}
				for rows := 1; rows <= x.Rows; rows++ {
					out := blank(rows, outputs)
					d.Linear([]device.Tensor{out}, x.Slice(0, rows), l)
					requireNear(t, want[:rows*outputs], elements(out), 3e-4)
				}
			})
		}
	}
}

// Equal activations all become the largest integer, and so do the codes at either end.
func TestSumsOfStoredCodesNeverOverflow(t *testing.T) {
	const outputs, inputs = 3 * kernel.PanelCols, 96
	for _, set := range kernel.Available() {
		d := open(t, set, plugin.BFloat16, 1)
		for _, f := range forms() {
			ends := []int8{-1 << (f.bits - 1), 1<<(f.bits-1) - 1}
			part := f.random(1, outputs, inputs)
			part.Quantized.ReadRow = func(row int, codes []int8, scales, _ []float32) {
				copy(codes, slices.Repeat(ends[row%2:][:1], inputs))
				copy(scales, slices.Repeat([]float32{1}, len(scales)))
			}
			l := newLinear(t, d, false, part)
			for _, rows := range []int{2, 8} {
				x, out := blank(rows, inputs), blank(rows, outputs)
				for i := range elements(x) {
					elements(x)[i] = float32(1 - i/inputs%2*2)
				}
				d.Linear([]device.Tensor{out}, x, l)
				for i, got := range elements(out) {
					require.InEpsilon(t, int(ends[i%2])*inputs*(1-i/outputs%2*2), got, 1e-6, "%s, %v", set.Name(), f)
				}
			}
		}
	}
}

func TestStoredQuantizedWeightsPassOnANaN(t *testing.T) {
	for _, set := range kernel.Available() {
		for _, bits := range []int{4, 8} {
			d, x, out := open(t, set, plugin.BFloat16, 1), tensor(64, make([]float32, 128)...), blank(2, 1)
			elements(x)[70] = float32(math.NaN())
			d.Linear([]device.Tensor{out}, x, newLinear(t, d, false, form{bits, 32, true}.random(1, 1, 64)))
			assert.Equal(t, "[0 NaN]", fmt.Sprint(elements(out)), set.Name())
		}
	}
}

func TestPartsInAnyFormsHaveTheBitsOfASoloRun(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set := rapid.SampledFrom(kernel.Available()).Draw(t, "set")
		rows, inputs, most := rapid.IntRange(1, 60).Draw(t, "rows"), rapid.SampledFrom([]int{96, 1152}).Draw(t, "inputs"), 120
		if set.Name() == "generic" {
			rows, inputs, most = min(rows, 9), 96, 20
		}
		parts := []device.LinearPart{randomPart(1, 5, inputs, true)}
		for seed := range uint64(2) {
			parts = append(parts, rapid.SampledFrom(forms()).Draw(t, "form").random(seed, rapid.IntRange(1, most).Draw(t, "outputs"), inputs))
		}
		parts = rapid.Permutation(parts).Draw(t, "order")
		d, solo := open(t, set, plugin.BFloat16, rapid.IntRange(1, 4).Draw(t, "threads")), open(t, set, plugin.BFloat16, 1)
		l, x := newLinear(t, d, true, parts...).(*linear), tensor(inputs, random(2, rows*inputs)...)
		var together []device.Tensor
		for _, p := range l.parts {
			together = append(together, blank(rows, p.cols))
		}
		d.Linear(together, x, l)
		for p, part := range parts {
			w, alone := newLinear(t, solo, false, part), blank(rows, together[p].Cols)
			for i := range rows {
				solo.Linear([]device.Tensor{alone.Slice(i, i+1)}, x.Slice(i, i+1), w)
			}
			requireSameBits(t, elements(alone), elements(together[p]))
		}
	})
}

func TestStoredQuantizedWeightsKeepTheirSize(t *testing.T) {
	for f, bits := range map[form]float64{
		{4, 32, false}: 4.5, {4, 32, true}: 5, {4, 128, true}: 4.25, {5, 32, false}: 5.5, {6, 16, false}: 7,
		{8, 32, false}: 8.5, {2, 16, true}: 4, {3, 16, false}: 4, {8, 0, false}: 8 + 16.0/256,
	} {
		d := open(t, fastest(), plugin.BFloat16, 1)
		newLinear(t, d, false, f.random(1, 32, 256))
		assert.EqualValues(t, 32*256*bits/8, d.weights.Used(), "%v", f)
	}
}

func TestWhichStoredWeightsAreDeclined(t *testing.T) {
	takes := func(dtype plugin.DType, quantization string, group int) bool {
		part := form{4, group, false}.random(1, 1, 96)
		return openAs(t, fastest(), dtype, 1, quantization).TakesQuantizedExperts(device.Expert{Gate: randomPart(1, 1, 96, false), Up: part, Down: part})
	}
	assert.True(t, takes(plugin.Float16, "", 32))
	assert.False(t, takes(plugin.Float16, "", 24), "no kernel has such groups")
	assert.False(t, takes(plugin.Float32, "", 32), "float32 is exact")
	assert.False(t, takes(plugin.Float16, "int8", 32), "the flag asks for other weights")
}

func TestAScaleBeyondFloat16IsRefused(t *testing.T) {
	part := form{4, 32, false}.random(1, 1, 32)
	part.Name, part.Quantized.ReadRow = "lm_head", func(_ int, _ []int8, scales, _ []float32) { scales[0] = -1e5 }
	_, err := open(t, fastest(), plugin.BFloat16, 2).NewLinear(device.LinearSpec{Parts: []device.LinearPart{part}})
	assert.ErrorContains(t, err, "lm_head: a scale or an offset is -100000")
}

// With one choice whose weight is 1, a layer is its expert's three linear layers.
func TestExpertsOfStoredQuantizedWeightsAreTheirLinearLayers(t *testing.T) {
	const hidden, size, tokens = 96, 48, 14
	for _, set := range kernel.Available() {
		d, spec := open(t, set, plugin.BFloat16, 2), randomExperts(softmaxRouting(3, 1), hidden, size, tokens)
		expert := func(i uint64) device.Expert {
			return device.Expert{
				Gate: form{4, 32, true}.random(i, size, hidden), Up: form{8, 32, false}.random(10+i, size, hidden),
				Down: form{6, 16, false}.random(20+i, hidden, size),
			}
		}
		spec.Expert = func(i int) (device.Expert, error) { return expert(uint64(i)), nil }
		x := tensor(hidden, random(1, tokens*hidden)...)
		got := runExperts(d, newExperts(t, d, spec), x)
		for i := range tokens {
			e, both, gated, want := expert(uint64(choose(spec, matrix(x).Row(i))[0].Expert)), blank(1, 2*size), blank(1, size), blank(1, hidden)
			d.Linear([]device.Tensor{both}, x.Slice(i, i+1), newLinear(t, d, false, e.Gate, e.Up))
			d.SwiGLU(gated, both)
			d.Linear([]device.Tensor{want}, gated, newLinear(t, d, false, e.Down))
			requireSameBits(t, elements(want), matrix(got).Row(i))
		}
	}
}

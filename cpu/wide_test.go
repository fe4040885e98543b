package cpu

import (
	"fmt"
	"slices"
	"testing"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// wideCase is a layer of more than 2,048 inputs, which AVX-512 cuts into slabs. Its weights
// are stored in a form, or else are floats for that --quantization.
type wideCase struct {
	quantization string
	stored       form
	inputs       int
}

// wideCases has two slabs and three, with short last slabs and short last groups.
func wideCases() (all []wideCase) {
	for _, quantization := range weightForms() {
		all = append(all, wideCase{quantization, form{}, 2049}, wideCase{quantization, form{}, 4870})
	}
	for _, bits := range []int{2, 3, 4, 5, 6, 8} {
		for i, group := range []int{16, 32, 128, 0} {
			for j, offsets := range []bool{false, true} {
				unit := max(group, 1)
				inputs := ceilDiv([]int{2049, 4097, 4990}[(bits+i+j)%3], unit) * unit
				all = append(all, wideCase{"", form{bits, group, offsets}, inputs})
			}
		}
	}
	return all
}

func (c wideCase) part(outputs int, bias bool) device.LinearPart {
	part := randomPart(1, outputs, 1, bias)
	if c.stored.bits == 0 {
		part.Weight = randomPart(1, outputs, c.inputs, false).Weight
	} else {
		part.Weight, part.Quantized = device.Array{}, c.stored.random(1, outputs, c.inputs).Quantized
	}
	return part
}

// The rows repeat three that are checked against float64. A row of the wrong index shows,
// since no block of rows is a multiple of three on AVX-512.
func TestWideLayersMatchFloat64AndHaveTheBitsOfASoloRun(t *testing.T) {
	const distinct = 3
	for _, set := range kernel.Available() {
		if set.Name() == "generic" { // It has no slabs, and is slow.
			continue
		}
		for i, c := range wideCases() {
			t.Run(fmt.Sprint(set.Name(), c), func(t *testing.T) {
				// From 1 to 7 panels, of which the last may have padding.
				outputs := (1+i%7)*kernel.PanelCols - i%2*5
				part, x := c.part(outputs, i%5 < 3), exactActivations(3, distinct, c.inputs)
				solo, shared := openAs(t, preferring12Bits{set}, plugin.BFloat16, 1, c.quantization), openAs(t, preferring12Bits{set}, plugin.BFloat16, 2+i%2, c.quantization)
				l, alone := newLinear(t, solo, false, part), blank(distinct, outputs)
				var held device.LinearPart
				if part.Quantized != nil {
					held = asFloats(part)
				} else {
					held = device.LinearPart{Weight: device.NewArray(plugin.Float32, c.inputs, elements(embedAll(solo, l, outputs, c.inputs))), Bias: part.Bias}
				}
				for row := range distinct {
					solo.Linear([]device.Tensor{alone.Slice(row, row+1)}, x.Slice(row, row+1), l)
					// Sums are about 10, and a lost block of inputs would change one by about 1.
					requireNear(t, product(matrix(x).Row(row), held, plugin.Float32), matrix(alone).Row(row), 2e-3)
				}

				many, want := tensor(c.inputs, slices.Repeat(elements(x), groupRows/distinct)...), slices.Repeat(elements(alone), groupRows/distinct)
				for d, l := range map[*dev]device.Linear{solo: l, shared: newLinear(t, shared, false, part)} {
					for _, rows := range []int{1, 2 + i%6, 8 + i%40, groupRows} {
						out := blank(rows, outputs)
						d.Linear([]device.Tensor{out}, many.Slice(0, rows), l)
						requireSameBits(t, want[:rows*outputs], elements(out))
					}
				}
			})
		}
	}
}

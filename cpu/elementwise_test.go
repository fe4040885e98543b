package cpu

import (
	"math"
	"testing"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func TestElementwiseOperatorsMatchHandCalculations(t *testing.T) {
	for _, set := range kernel.Available() {
		d, x, out := open(t, set, plugin.Float32, 1), tensor(2, 4, 8, -12, 16), blank(2, 2)

		d.Combine(out, x, tensor(2, 1, 2, 3, 4), 0.5, -3)
		requireNear(t, []float32{-1, -2, -15, -4}, elements(out), 0)
		d.Combine(out, x, device.Tensor{}, 2, 7)
		requireNear(t, []float32{8, 16, -24, 32}, elements(out), 0)

		// sigmoid(ln 3) is 0.75.
		ln3 := float32(math.Log(3))
		d.SigmoidGate(out, x, tensor(2, ln3, 0, 1000, -1000))
		requireNear(t, []float32{3, 4, -12, 0}, elements(out), 1e-6)
		d.SigmoidGate(out, x, tensor(1, ln3, -ln3))
		requireNear(t, []float32{3, 6, -3, 4}, elements(out), 1e-6)

		d.SliceColumns(out, tensor(3, 0, 0, 0, 1, 2, 3, 4, 5, 6).Slice(1, 3), 1)
		requireNear(t, []float32{2, 3, 5, 6}, elements(out), 0)
		d.SliceColumns(out.Slice(0, 0), x.Slice(0, 0), 1)
	}
}

func TestActivationsMatchHandCalculations(t *testing.T) {
	for _, set := range kernel.Available() {
		d, out := open(t, set, plugin.Float32, 1), blank(2, 2)

		// In its tanh form, gelu(1) is 0.841192 and gelu(-2) is -0.0454023.
		d.GeGLU(out, tensor(4, 1, -2, 2, 10, 1e15, -1e15, 1e-15, 1))
		requireNear(t, []float32{1.682384, -0.454023, 1, 0}, elements(out), 1e-6)

		ln3 := float32(math.Log(3))
		d.SiLUGate(out, tensor(2, 4, 8, 5, 2), tensor(2, ln3, -ln3, 0, 100))
		requireNear(t, []float32{3 * ln3, -2 * ln3, 0, 200}, elements(out), 1e-6)

		// The variances are 9 and 0; with eps, 25 and 16.
		d.LayerNorm(out, tensor(2, 1001, 1007, 3, 3), tensor(2, 5, 10), tensor(2, 1, -1), 16)
		requireNear(t, []float32{-2, 5, 1, -1}, elements(out), 1e-6)
	}
}

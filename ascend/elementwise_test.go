//go:build linux && cgo

package ascend

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Every operand is a slice that starts at an address that CANN would not take as it is.
func TestElementwiseOperatorsOnUnalignedSlices(t *testing.T) {
	for _, dtype := range []plugin.DType{plugin.Float16, plugin.BFloat16} {
		t.Run(string(dtype), func(t *testing.T) {
			d := openSim(t, dtype)
			upload := func(cols int, values ...float32) device.Tensor {
				tensor, err := d.Upload(device.NewArray(dtype, cols, slices.Concat(make([]float32, cols), values)))
				require.NoError(t, err)
				return tensor.Slice(1, tensor.Rows)
			}
			check := func(out device.Tensor, want ...float32) {
				t.Helper()
				got, err := d.Read(out)
				require.NoError(t, err)
				assert.InDeltaSlice(t, want, got, 1e-6)
			}
			x, y, out := upload(3, 1, 2, 3, 4, 5, 6), upload(3, 8, 0, -8, 2, 4, 6), upload(3, 0, 0, 0, 0, 0, 0)

			d.Combine(out, x, device.Tensor{}, 0.5, 7)
			check(out, 0.5, 1, 1.5, 2, 2.5, 3)
			d.Combine(out, x, y, 1, 0.25)
			check(out, 3, 2, 1, 4.5, 6, 7.5)
			d.Combine(out, x, y, -2, 1)
			check(out, 6, -4, -14, -6, -6, -6)
			d.Combine(out, x, y, 3, 0.5)
			check(out, 7, 6, 5, 13, 17, 21)

			d.SigmoidGate(out, x, upload(1, 0, 100))
			check(out, 0.5, 1, 1.5, 4, 5, 6)
			d.SigmoidGate(out, x, upload(3, 0, 100, -100, 100, -100, 0))
			check(out, 0.5, 2, 0, 4, 0, 3)

			narrow := upload(2, 0, 0, 0, 0)
			d.SliceColumns(narrow, x, 0)
			check(narrow, 1, 2, 4, 5)
			d.SliceColumns(narrow, x, 1)
			check(narrow, 2, 3, 5, 6)
		})
	}
}

package cpu

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// tester is what testing.TB and rapid.T share.
type tester interface {
	require.TestingT
	Cleanup(func())
}

func weightForms() []string { return []string{"none", "", "int16", "int8", "int4"} }

func fastest() kernel.Set { return kernel.Available()[0] }

// open opens a device that keeps weights in dtype.
func open(t tester, set kernel.Set, dtype plugin.DType, threads int) *dev {
	d := newDevice(set, dtype, threads, 8<<30, nil)
	d.quantization = noScheme
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return d
}

// openAs opens a device whose linear layers have that --quantization.
func openAs(t tester, set kernel.Set, dtype plugin.DType, threads int, quantization string) *dev {
	d := open(t, set, dtype, threads)
	d.quantization = quantization
	return d
}

// random returns numbers that are uniform between -1 and 1.
func random(seed uint64, n int) []float32 {
	source := rand.NewPCG(seed, 1)
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(int32(source.Uint64())) / (1 << 31)
	}
	return values
}

// tensor returns a view of values, which operators read and write in place.
func tensor(cols int, values ...float32) device.Tensor {
	return device.Tensor{Storage: values, Rows: len(values) / cols, Cols: cols, DType: plugin.Float32}
}

// blank returns a tensor of NaNs, so that an element left unwritten shows.
func blank(rows, cols int) device.Tensor {
	values := make([]float32, rows*cols)
	for i := range values {
		values[i] = float32(math.NaN())
	}
	return tensor(cols, values...)
}

func index(values ...int32) device.Tensor { return indexTensor(&values) }

func elements(t device.Tensor) []float32 { return matrix(t).Data }

func requireNear(t require.TestingT, want, got []float32, tolerance float64) {
	require.Len(t, got, len(want))
	for i := range want {
		if !(math.Abs(float64(want[i]-got[i])) <= tolerance) {
			require.Failf(t, "out of tolerance", "element %d: want %g, got %g", i, want[i], got[i])
		}
	}
}

func requireSameBits(t require.TestingT, want, got []float32) {
	require.Len(t, got, len(want))
	for i := range want {
		if math.Float32bits(want[i]) != math.Float32bits(got[i]) || math.IsNaN(float64(got[i])) {
			require.Failf(t, "different bits", "element %d: want %g, got %g", i, want[i], got[i])
		}
	}
}

func TestRowOperatorsMatchHandCalculations(t *testing.T) {
	for _, set := range kernel.Available() {
		d := open(t, set, plugin.Float32, 1)
		out, second := blank(2, 2), blank(2, 2)

		// The mean squares are 25 and 0; with eps, 36 and 11.
		d.RMSNorm(out, tensor(2, 1, 7, 0, 0), tensor(2, 6, -3), 11)
		requireNear(t, []float32{1, -3.5, 0, 0}, elements(out), 1e-6)

		d.AddRMSNorm(out, second, tensor(2, 3, 3, 1, 1), tensor(2, -2, 4, 4, -6), tensor(2, 6, -3), 11)
		requireNear(t, []float32{1, 7, 5, -5}, elements(second), 0)
		requireNear(t, []float32{1, -3.5, 5, 2.5}, elements(out), 1e-6)

		// silu(ln 3) is 0.75·ln 3, and silu(-ln 3) is -0.25·ln 3.
		ln3 := float32(math.Log(3))
		d.SwiGLU(out, tensor(4, ln3, -ln3, 4, 8, 0, 100, 5, 2))
		requireNear(t, []float32{3 * ln3, -2 * ln3, 0, 200}, elements(out), 1e-6)

		d.Gather(out, tensor(2, 0, 0, 1, 2, 3, 4, 5, 6).Slice(1, 4), index(2, 0))
		requireNear(t, []float32{5, 6, 1, 2}, elements(out), 0)

		// Position 1 turns the first pair of a head by 90° and the second by 180°.
		q, k := blank(1, 8), blank(1, 4)
		d.RoPE(q, k, tensor(8, 1, 2, 3, 4, 5, 6, 7, 8), tensor(4, 9, 10, 11, 12), index(1), tensor(4, 1, 1, 0, 0, 0, -1, 1, 0))
		requireNear(t, []float32{-3, -2, 1, -4, -7, -6, 5, -8}, elements(q), 0)
		requireNear(t, []float32{-11, -10, 9, -12}, elements(k), 0)
		require.NoError(t, d.Sync())
	}
}

func TestRowOperatorsCoverEveryRowWhenShared(t *testing.T) {
	const rows, cols = 101, 300
	d := open(t, fastest(), plugin.Float32, 3)
	x, together, alone := tensor(2*cols, random(1, rows*2*cols)...), blank(rows, cols), blank(rows, cols)
	d.SwiGLU(together, x)
	for i := range rows {
		d.SwiGLU(alone.Slice(i, i+1), x.Slice(i, i+1))
	}
	requireSameBits(t, elements(alone), elements(together))
}

func TestBadIndexIsReportedOnceAtTheNextWait(t *testing.T) {
	d := open(t, fastest(), plugin.BFloat16, 1)
	out, x := blank(1, 2), tensor(2, 1, 2, 3, 4)
	table := newLinear(t, d, false, device.LinearPart{Weight: device.NewArray(plugin.Float32, 2, elements(x))})
	for want, run := range map[string]func(){
		"token 2 is outside 0 to 1":    func() { d.Embed(out, table, index(2)) },
		"row -1 is outside 0 to 1":     func() { d.Gather(out, x, index(-1)) },
		"position 7 is outside 0 to 1": func() { d.RoPE(out, blank(1, 2), x.Slice(0, 1), x.Slice(1, 2), index(7), x) },
	} {
		run()
		_, err := d.Read(out)
		assert.EqualError(t, err, want)
		assert.NoError(t, d.Sync())
	}
}

func TestReadReturnsAView(t *testing.T) {
	d := open(t, fastest(), plugin.BFloat16, 1)
	x, err := d.Upload(device.NewArray(plugin.Float16, 2, []float32{1, 2, 3, 4}))
	require.NoError(t, err)
	row, err := d.Read(x.Slice(1, 2))
	require.NoError(t, err)
	row[0] = 9
	all, err := d.Read(x)
	require.NoError(t, err)
	assert.Equal(t, []float32{1, 2, 9, 4}, all)
}

func TestWeightsCountAsUsedAndMustFit(t *testing.T) {
	d := open(t, fastest(), plugin.BFloat16, 1)
	d.available = 1 << 20
	part := device.LinearPart{Name: "lm_head", Weight: device.NewArray(plugin.Float32, 1024, make([]float32, 320*1024))}
	newLinear(t, d, false, part)
	memory, err := d.Memory()
	require.NoError(t, err)
	assert.Equal(t, device.Memory{Total: 1 << 20, FreeAtOpen: 1 << 20, Used: 640 << 10, DefaultKV: 4 << 30, Weights: 640 << 10}, memory)

	_, err = d.NewLinear(device.LinearSpec{Parts: []device.LinearPart{part}})
	assert.ErrorContains(t, err, "lm_head: the weights need at least 2 MiB as bfloat16, but 1 MiB of memory is available")
}

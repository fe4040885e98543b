package models

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
	"github.com/belay-engine/belay/worker/internal/quant"
)

// naiveDevice fails on Quantized weights, as an old plugin would.
func TestWeightOnlyCheckpointsAreWidenedForOtherDevices(t *testing.T) {
	for _, name := range []string{"awq", "gptq", "compressed-tensors"} {
		m := fixture.WeightOnly(t, name)
		worst, _ := open(t, m).deviation(m.Prompts[1])
		assert.Less(t, worst, 1e-3, name)
	}
}

// choosyDevice takes quantized layers with at least so many inputs, and counts their weights.
type choosyDevice struct {
	*naiveDevice
	leastCols int
	taken     *int64
}

func (d choosyDevice) TakesQuantized(spec device.LinearSpec) bool {
	return spec.Parts[0].Quantized.Cols >= d.leastCols
}

func (choosyDevice) TakesQuantizedExperts(device.Expert) bool { panic("it is not a device.MoE") }

func (d choosyDevice) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	for i, p := range spec.Parts {
		if p.Quantized != nil {
			assert.GreaterOrEqual(d.t, p.Quantized.Cols, d.leastCols, p.Name)
			*d.taken += int64(p.Quantized.Rows * p.Quantized.Cols)
		}
		spec.Parts[i] = quant.Widen(p, plugin.Float32)
	}
	return d.naiveDevice.NewLinear(spec)
}

func TestADeviceGetsExactlyTheQuantizedLayersThatWerePlanned(t *testing.T) {
	// The model has attention of 32 by 256 and 128, a dense MLP of 96, and 8 experts of 64.
	const qkv, o, mlp, experts = 2 * 32 * 512, 2 * 256 * 32, 3 * 32 * 96, 8 * 3 * 32 * 64
	dir := fixture.WeightOnly(t, "gptq").Dir
	for _, c := range []struct {
		ranks, leastCols int
		want             int64
	}{
		{1, 0, qkv + o + mlp + experts},
		{1, 64, o + mlp/3},
		{2, 0, (qkv + o + mlp + experts) / 2},
		// A quarter of the MLP is 24 inputs, so that rank 1 would have groups of 8.
		{4, 0, qkv*3/8 + (o+mlp*2/3+experts)/4},
	} {
		spec, err := Inspect(dir, "", program.Layout{Place: device.Place{Size: c.ranks}})
		require.NoError(t, err)
		dev := choosyDevice{&naiveDevice{t: t}, c.leastCols, new(int64)}
		_, err = spec.Load(dev, c.ranks/4, idle(spec), testLimits)
		require.NoError(t, err)
		assert.Equal(t, c.want, *dev.taken, "%+v", c)
		var planned, bytes int64
		for _, g := range spec.Grouped {
			if g.TakenBy(dev) {
				planned, bytes = planned+g.Parameters, bytes+g.Bytes
			}
		}
		if c.ranks == 1 {
			assert.Equal(t, [2]int64{c.want, c.want/2 + c.want/32*2}, [2]int64{planned, bytes})
		}
	}
}

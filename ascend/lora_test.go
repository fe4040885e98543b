//go:build linux && cgo

package ascend

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const loraInputs, loraOutputs = 64, 16

// adaptedLayer has two parts, two slots and two tokens, whose inputs are all 1.
type adaptedLayer struct {
	bench
	base  device.Linear
	slots device.LowRank
	x     device.Tensor
	out   []device.Tensor
}

// newAdaptedLayer has weights of 1/64, so that each result is 1 without an adapter.
func newAdaptedLayer(b bench, split bool) *adaptedLayer {
	l := &adaptedLayer{bench: b, x: b.upload(loraInputs, slices.Repeat([]float32{1}, 2*loraInputs))}
	l.out = []device.Tensor{b.empty(2, 2*loraOutputs)}
	if split {
		l.out = []device.Tensor{b.empty(2, loraOutputs), b.empty(2, loraOutputs)}
	}
	part := device.LinearPart{Weight: constant(loraOutputs, loraInputs, 1.0/loraInputs)}
	var err error
	l.base, err = b.dev.NewLinear(device.LinearSpec{Parts: []device.LinearPart{part, part}, Split: split})
	require.NoError(b, err)
	l.slots, err = b.dev.NewLowRank(device.LowRankSpec{
		Slots: 2, Rank: 4, Inputs: loraInputs, Outputs: []int{loraOutputs, loraOutputs}, Split: split, MaxTokens: 2,
	})
	require.NoError(b, err)
	return l
}

func constant(rows, cols int, value float32) device.Array {
	return array(cols, slices.Repeat([]float32{value}, rows*cols))
}

// adding returns an adapter that adds rank·scale to each result.
func adding(rank int, scale float32) []device.LowRankPart {
	part := device.LowRankPart{A: constant(rank, loraInputs, 1.0/loraInputs), B: constant(loraOutputs, rank, 1), Scale: scale}
	return []device.LowRankPart{part, part}
}

func (l *adaptedLayer) forward() {
	l.dev.Linear(l.out, l.x, l.base)
	l.dev.AddLowRank(l.out, l.x, l.slots)
}

// expect gives the value of all of each token's results.
func (l *adaptedLayer) expect(first, second float32) {
	for _, out := range l.out {
		l.compare(slices.Concat(slices.Repeat([]float32{first}, out.Cols), slices.Repeat([]float32{second}, out.Cols)), l.read(out))
	}
}

func TestLoRALaunchesOnlyForAnAdapterThatChangesTheLayer(t *testing.T) {
	for name, split := range map[string]bool{"joined": false, "split": true} {
		t.Run(name, func(t *testing.T) {
			l := newAdaptedLayer(newBench(t, plugin.BFloat16), split)
			launches := func(slots ...int32) int {
				before := simtest.Counter("launches")
				l.dev.ChooseSlots(slots)
				l.forward()
				return int(simtest.Counter("launches")-before) - len(l.out)
			}
			require.NoError(t, l.dev.Profile(func() error { launches(device.NoSlot, device.NoSlot); return nil }))
			assert.Positive(t, simtest.Counter("aclnnInplaceAddmmGetWorkspaceSize"), "profiling measures the operators")
			require.NoError(t, l.dev.SetLowRank(l.slots, 1, adding(2, 3)))
			syncs, mallocs := simtest.Counter("syncs"), simtest.Counter("mallocs")
			assert.Zero(t, launches(device.NoSlot, device.NoSlot))
			assert.Zero(t, launches(0, device.NoSlot))
			assert.Equal(t, 2+len(l.out), launches(0, 1))
			slots := []int32{1, 0}
			assert.Zero(t, testing.AllocsPerRun(2, func() { l.dev.ChooseSlots(slots); l.forward() }))
			assert.Equal(t, syncs, simtest.Counter("syncs"))
			assert.Equal(t, mallocs, simtest.Counter("mallocs"))
			l.expect(7, 1)
		})
	}
}

func TestGraphsWarmedWithoutAdaptersFollowThemOnAnyBase(t *testing.T) {
	for _, scheme := range []string{"", schemeInt8, schemeInt4} {
		t.Run(scheme, func(t *testing.T) {
			b := newBench(t, plugin.BFloat16)
			b.dev.scheme, b.dev.graphSizes = scheme, []int{2}
			l, g := newAdaptedLayer(b, true), &graphRunner{dev: b.dev}
			require.NoError(t, g.WarmUp(func(int) error {
				l.dev.ChooseSlots([]int32{device.NoSlot, device.NoSlot})
				g.Forward(nil, nil, l.forward)
				return l.dev.Sync()
			}))
			assert.Zero(t, simtest.Counter("cold_captures"))
			assert.Equal(t, scheme == "", simtest.Counter("aclnnMatmul") > 0)
			require.NoError(t, l.dev.SetLowRank(l.slots, 0, adding(4, 0.5)))
			l.dev.ChooseSlots([]int32{device.NoSlot, 0})
			l.dev.stream.Replay(g.graphs[0])
			l.expect(1, 3)
		})
	}
}

func TestAnAdapterThatDoesNotFitLeavesItsSlotAsItWas(t *testing.T) {
	l := newAdaptedLayer(newBench(t, plugin.Float16), true)
	require.NoError(t, l.dev.SetLowRank(l.slots, 0, adding(1, 2)))
	overflowing := []device.LowRankPart{adding(1, 1)[0], adding(1, -70000)[0]}
	assert.ErrorContains(t, l.dev.SetLowRank(l.slots, 0, overflowing), "a weight of 70000, with its scale, which float16 cannot hold")
	assert.ErrorContains(t, l.dev.SetLowRank(l.slots, 0, adding(5, 1)), "ranks up to 4")
	assert.ErrorContains(t, l.dev.SetLowRank(l.slots, 0, adding(1, 1)[:1]), "of 1 parts")
	assert.ErrorContains(t, l.dev.SetLowRank(l.slots, 2, adding(1, 1)), "for slot 2")
	_, err := l.dev.NewLowRank(device.LowRankSpec{Slots: 1, MaxTokens: 4})
	assert.ErrorContains(t, err, "an earlier one has 2 for 2")
	l.dev.ChooseSlots([]int32{0, 0, 0})
	assert.ErrorContains(t, l.dev.Sync(), "for 3 tokens, but the layers take 2")

	l.dev.ChooseSlots([]int32{0, 1})
	l.forward()
	l.expect(3, 1)
}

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

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func deltaSpec(keyHeads, valueHeads, keySize, valueSize, convWidth int) attention.DeltaSpec {
	return attention.DeltaSpec{KeyHeads: keyHeads, ValueHeads: valueHeads, KeySize: keySize, ValueSize: valueSize, ConvWidth: convWidth}
}

// randomDeltaWeights gives the heads memories of between about 1 and 100 tokens.
func randomDeltaWeights(s attention.DeltaSpec) attention.DeltaWeights {
	aLog := random(2, s.ValueHeads)
	for i, v := range aLog {
		aLog[i] = 2*v - 2
	}
	return attention.DeltaWeights{
		Conv: randomPart(1, s.Channels(), s.ConvWidth, false).Weight,
		ALog: device.NewArray(plugin.Float32, s.ValueHeads, aLog), DTBias: randomPart(3, 1, s.ValueHeads, false).Weight,
	}
}

// deltaLayer runs requests through one cache, whose blocks start out full of NaNs.
type deltaLayer struct {
	*deltaBackend
	params attention.Weights
	states attention.Cache
}

func newDeltaLayer(t require.TestingT, d *dev, spec attention.DeltaSpec, state plugin.DType, numBlocks int) *deltaLayer {
	b, err := newDelta(d, spec, plugin.Config{StateDType: state})
	require.NoError(t, err)
	l := &deltaLayer{deltaBackend: b.(*deltaBackend)}
	l.params, err = b.NewWeights(randomDeltaWeights(spec))
	require.NoError(t, err)
	l.states, err = b.NewCache(numBlocks)
	require.NoError(t, err)
	spoil(l.states.([]byte))
	return l
}

// deltaRow is a request's share of a step. Its inputs depend on its seed and positions.
type deltaRow struct {
	seed         uint64
	from, tokens int
	initial      int32
	// slots are those of its last tokens.
	slots []int32
}

func (l *deltaLayer) inputs(rows ...deltaRow) (*attention.CommonMetadata, attention.DeltaInputs) {
	step := &attention.CommonMetadata{NumReqs: len(rows), NumActualReqs: len(rows), QueryStartLoc: []int32{0}}
	var qkv, a, b []float32
	for _, r := range rows {
		for position := r.from; position < r.from+r.tokens; position++ {
			seed := r.seed<<20 + 3*uint64(position)
			qkv, a, b = append(qkv, random(seed, l.spec.Channels())...), append(a, random(seed+1, l.spec.ValueHeads)...), append(b, random(seed+2, l.spec.ValueHeads)...)
		}
		step.SlotMapping = slices.Concat(step.SlotMapping, slices.Repeat([]int32{attention.PaddingSlot}, r.tokens-len(r.slots)), r.slots)
		step.QueryStartLoc, step.InitialStates = append(step.QueryStartLoc, int32(len(step.SlotMapping))), append(step.InitialStates, r.initial)
	}
	step.NumInputTokens, step.NumActualTokens = len(step.SlotMapping), len(step.SlotMapping)
	return step, attention.DeltaInputs{QKV: tensor(l.spec.Channels(), qkv...), A: tensor(l.spec.ValueHeads, a...), B: tensor(l.spec.ValueHeads, b...)}
}

func (l *deltaLayer) forward(step *attention.CommonMetadata, in attention.DeltaInputs) device.Tensor {
	out := blank(in.QKV.Rows, l.spec.ValueHeads*l.spec.ValueSize)
	l.Forward(out, in, l.params, l.states, l.Plan(step))
	return out
}

func (l *deltaLayer) requireReference(t *testing.T, oracle *attention.DeltaReference, step *attention.CommonMetadata, in attention.DeltaInputs, tolerance float64) {
	got := elements(l.forward(step, in))
	want := make([]float32, len(got))
	oracle.Forward(want, elements(in.QKV), elements(in.A), elements(in.B), step)
	requireNear(t, want, got, tolerance)
}

const noState = attention.PaddingSlot

func TestDeltaMatchesTheReference(t *testing.T) {
	steps := [][]deltaRow{
		{{1, 0, 9, noState, []int32{3}}, {2, 0, 1, noState, []int32{0}}},
		{{1, 9, 1, 3, []int32{3}}, {2, 1, 1, 0, []int32{1}}},
		// Request 1 has two drafts. Request 3 shares the state that request 2 left behind.
		{{1, 10, 3, 3, []int32{3, 4, 2}}, {3, 1, 2, 0, []int32{5}}, {2, 2, 5, 1, []int32{1}}},
		// One draft was accepted, and request 4 reuses the block of the other.
		{{1, 12, 1, 4, []int32{4}}, {4, 0, 2, noState, []int32{2}}, {3, 3, 1, 5, []int32{5}}},
	}
	specs := []attention.DeltaSpec{deltaSpec(1, 2, 128, 128, 4), deltaSpec(5, 15, 6, 35, 2), deltaSpec(9, 9, 120, 3, 5)}
	for _, set := range kernel.Available() {
		for state, tolerance := range map[plugin.DType]float64{plugin.Float32: 1e-6, plugin.Float16: 0x1p-11, plugin.BFloat16: 0x1p-8} {
			for i, spec := range specs {
				t.Run(fmt.Sprint(set.Name(), "/", state, "/", i), func(t *testing.T) {
					l := newDeltaLayer(t, open(t, set, plugin.BFloat16, 2), spec, state, 6)
					oracle := attention.NewDeltaReference(spec, randomDeltaWeights(spec))
					for _, rows := range steps {
						step, in := l.inputs(rows...)
						l.requireReference(t, oracle, step, in, tolerance)
					}
				})
			}
		}
	}
}

// One border between passes follows a request's first token, and one lies among drafts.
// Some gates are far beyond the range of exp, and the last request is padding.
func TestDeltaMatchesTheReferenceAcrossPasses(t *testing.T) {
	spec := deltaSpec(1, 2, 8, 20, 4)
	for _, set := range kernel.Available() {
		l, oracle := newDeltaLayer(t, open(t, set, plugin.Float32, 2), spec, "", 5), attention.NewDeltaReference(spec, randomDeltaWeights(spec))
		step, in := l.inputs(deltaRow{1, 0, 2*deltaPassTokens + 5, noState, []int32{0}})
		elements(in.A)[20], elements(in.A)[31], elements(in.B)[40], elements(in.B)[51] = 1e4, -1e4, 1e4, -1e4
		l.requireReference(t, oracle, step, in, 1e-6)

		step, in = l.inputs(deltaRow{2, 0, deltaPassTokens - 1, noState, []int32{1}},
			deltaRow{1, 300, deltaPassTokens + 2, 0, []int32{0, 2, 3}}, deltaRow{3, 0, 1, noState, nil})
		step.NumActualReqs, step.NumActualTokens = 2, step.NumActualTokens-1
		l.requireReference(t, oracle, step, in, 1e-6)

		step, in = l.inputs(deltaRow{4, 0, 1, 0, []int32{0}}, deltaRow{5, 0, 1, 2, []int32{4}}, deltaRow{6, 0, 1, 3, []int32{3}})
		l.requireReference(t, oracle, step, in, 1e-6)
	}
}

func TestDeltaHasTheBitsOfAWholePrefill(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set, state := rapid.SampledFrom(kernel.Available()).Draw(t, "set"), rapid.SampledFrom(floatTypes()).Draw(t, "state")
		keyHeads := rapid.SampledFrom([]int{1, 2, 5}).Draw(t, "keyHeads")
		spec := deltaSpec(keyHeads, keyHeads*rapid.IntRange(1, 3).Draw(t, "group"), rapid.SampledFrom([]int{1, 6, 19}).Draw(t, "keySize"),
			rapid.SampledFrom([]int{2, 32, 35}).Draw(t, "valueSize"), rapid.IntRange(2, 4).Draw(t, "convWidth"))
		if set.Name() == "generic" { // It is slow under the race detector.
			spec = deltaSpec(1, 1, 3, 2, spec.ConvWidth)
		}
		const numBlocks = 8
		count, seed := rapid.IntRange(1, 24).Draw(t, "count"), rapid.Uint64().Draw(t, "seed")
		whole := newDeltaLayer(t, open(t, set, plugin.Float32, 1), spec, state, 1)
		want := whole.forward(whole.inputs(deltaRow{seed, 0, count, noState, []int32{0}}))

		l := newDeltaLayer(t, open(t, set, plugin.Float32, rapid.IntRange(1, 4).Draw(t, "threads")), spec, state, numBlocks)
		shuffle, current := rand.New(rand.NewPCG(seed, 0)), int32(noState)
		for done := 0; done < count; {
			free := make([]int32, 0, numBlocks)
			for _, id := range shuffle.Perm(numBlocks) {
				if int32(id) != current {
					free = append(free, int32(id))
				}
			}
			if current != noState && rapid.Bool().Draw(t, "inPlace") {
				free[1] = current
			}
			n := rapid.IntRange(1, min(8, count-done)).Draw(t, "chunk")
			drafts := rapid.IntRange(0, min(3, n-1)).Draw(t, "drafts")
			rows := []deltaRow{{seed, done, n, current, free[1 : 2+drafts]}}
			beside := rapid.SampledFrom([]int{0, 0, 1, 3, deltaPassTokens - 2}).Draw(t, "beside")
			if beside > 0 {
				rows = slices.Insert(rows, 0, deltaRow{seed + 1, 0, beside, current, free[:1]})
				if free[1] == current {
					rows[0].initial = noState
				}
			}
			requireSameBits(t, elements(want.Slice(done, done+n)), elements(l.forward(l.inputs(rows...)).Slice(beside, beside+n)))
			rejected := rapid.IntRange(0, drafts).Draw(t, "rejected")
			done, current = done+n-rejected, free[1+drafts-rejected]
		}
	})
}

func TestDeltaNaNSpoilsOnlyItsOwnRequestFromThatTokenOn(t *testing.T) {
	for _, set := range kernel.Available() {
		for _, state := range floatTypes() {
			l := newDeltaLayer(t, open(t, set, plugin.Float32, 1), deltaSpec(1, 1, 4, 32, 2), state, 2)
			step, in := l.inputs(deltaRow{1, 0, 5, noState, []int32{0}}, deltaRow{2, 0, 2, noState, []int32{1}})
			want := l.forward(step, in)
			matrix(in.QKV).Row(2)[4] = float32(math.NaN())
			got := l.forward(step, in)
			requireSameBits(t, elements(want.Slice(0, 2)), elements(got.Slice(0, 2)))
			requireSameBits(t, elements(want.Slice(5, 7)), elements(got.Slice(5, 7)))
			assert.True(t, math.IsNaN(float64(matrix(got).Row(4)[0])), "%s, %s", set.Name(), state)
		}
	}
}

func TestStateOutsideThePoolIsAnError(t *testing.T) {
	l := newDeltaLayer(t, open(t, fastest(), plugin.Float32, 1), deltaSpec(1, 1, 2, 2, 2), "", 2)
	for want, r := range map[string]deltaRow{
		"block 2 is outside 0 to 1":  {1, 0, 2, 2, []int32{0}},
		"block 7 is outside 0 to 1":  {1, 0, 2, 0, []int32{0, 7}},
		"block -1 is outside 0 to 1": {1, 0, 2, 0, nil},
	} {
		l.forward(l.inputs(r))
		assert.EqualError(t, l.dev.Sync(), want)
	}
}

func TestStatePageBytesCountTheHistoryInFloat32(t *testing.T) {
	for state, size := range map[plugin.DType]int64{"": 4, plugin.BFloat16: 2} {
		b, err := newDelta(open(t, fastest(), plugin.BFloat16, 1), deltaSpec(16, 32, 128, 128, 4), plugin.Config{StateDType: state})
		require.NoError(t, err)
		assert.Equal(t, attention.Layout{PageBytes: 32*128*128*size + 3*8192*4}, b.Layout())
	}
}

func TestDeltaAllocatesNothing(t *testing.T) {
	for _, set := range kernel.Available() {
		l := newDeltaLayer(t, open(t, set, plugin.Float32, 2), deltaSpec(1, 2, 4, 35, 4), plugin.Float16, 3)
		step, in := l.inputs(deltaRow{1, 0, deltaPassTokens, noState, []int32{0}}, deltaRow{2, 0, 2, noState, []int32{1, 2}})
		out := l.forward(step, in)
		assert.Zero(t, testing.AllocsPerRun(2, func() { l.Forward(out, in, l.params, l.states, l.Plan(step)) }), set.Name())
	}
}

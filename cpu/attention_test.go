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

// sequence is a request's queries, keys and values at every position.
type sequence struct{ q, k, v device.Tensor }

func newSequence(seed uint64, spec attention.Spec, length int) sequence {
	wide, narrow := spec.Heads*spec.HeadSize, spec.KVHeads*spec.HeadSize
	return sequence{
		tensor(wide, random(seed, length*wide)...),
		tensor(narrow, random(seed+1, length*narrow)...),
		tensor(narrow, random(seed+2, length*narrow)...),
	}
}

// newSpec picks a scale that spreads the scores by a few units.
func newSpec(heads, kvHeads, headSize, blockSize int) attention.Spec {
	scale := float32(6 / math.Sqrt(float64(headSize)))
	return attention.Spec{Heads: heads, KVHeads: kvHeads, HeadSize: headSize, BlockSize: blockSize, Scale: scale}
}

func windowed(spec attention.Spec, window int, sinks bool) attention.Spec {
	spec.Window, spec.Sinks = window, sinks
	return spec
}

// describe returns the metadata of a step, given stride block ids per request.
func describe(rows []attention.Row, blockSize int, table []int32, stride int) *attention.CommonMetadata {
	m := &attention.CommonMetadata{
		NumReqs: len(rows), NumActualReqs: len(rows), QueryStartLoc: []int32{0},
		BlockSize: blockSize, BlockTable: table, BlockTableStride: stride,
	}
	for i, r := range rows {
		for pos := r.Computed; pos < r.Computed+r.Scheduled; pos++ {
			m.Positions = append(m.Positions, int32(pos))
			m.SlotMapping = append(m.SlotMapping, m.Blocks(i)[pos/blockSize]*int32(blockSize)+int32(pos%blockSize))
		}
		m.QueryStartLoc = append(m.QueryStartLoc, int32(len(m.Positions)))
		m.SeqLens = append(m.SeqLens, int32(r.Computed+r.Scheduled))
	}
	m.NumInputTokens, m.NumActualTokens = len(m.Positions), len(m.Positions)
	return m
}

// layer runs sequences through one cache, whose blocks are shuffled and start
// out full of NaNs.
type layer struct {
	*backend
	kv        attention.Cache
	sequences []sequence
	table     []int32
	stride    int
	// logits is set if the spec has sinks, and weights is the backend's copy.
	logits  []float32
	weights attention.Weights
}

func newLayer(t require.TestingT, d *dev, spec attention.Spec, seed uint64, sequences ...sequence) *layer {
	b, err := newBackend(d, spec, plugin.Config{})
	require.NoError(t, err)
	l := &layer{backend: b.(*backend), sequences: sequences}
	for _, s := range sequences {
		l.stride = max(l.stride, ceilDiv(s.q.Rows, spec.BlockSize))
	}
	for _, id := range rand.New(rand.NewPCG(seed, 0)).Perm(l.stride * len(sequences)) {
		l.table = append(l.table, int32(id))
	}
	l.kv, err = b.NewCache(len(l.table))
	require.NoError(t, err)
	if spec.Sinks {
		l.logits = random(9, spec.Heads)
		fastest().Scale(l.logits, l.logits, 8)
		l.weights, err = l.NewSinks(device.NewArray(plugin.Float32, spec.Heads, l.logits))
		require.NoError(t, err)
	}
	spoil(l.kv.(*kvCache).data)
	return l
}

// spoil fills memory with what is NaN in every type.
func spoil(data []byte) { copy(data, slices.Repeat([]byte{0xff}, len(data))) }

// inputs returns a step in which rows[i] is the share of sequence i.
func (l *layer) inputs(rows ...attention.Row) (step *attention.CommonMetadata, q, k, v device.Tensor) {
	var qs, ks, vs []float32
	for i, r := range rows {
		s, end := l.sequences[i], r.Computed+r.Scheduled
		qs = append(qs, elements(s.q.Slice(r.Computed, end))...)
		ks = append(ks, elements(s.k.Slice(r.Computed, end))...)
		vs = append(vs, elements(s.v.Slice(r.Computed, end))...)
	}
	s := l.sequences[0]
	return describe(rows, l.spec.BlockSize, l.table, l.stride), tensor(s.q.Cols, qs...), tensor(s.k.Cols, ks...), tensor(s.v.Cols, vs...)
}

func (l *layer) run(rows ...attention.Row) device.Tensor {
	step, q, k, v := l.inputs(rows...)
	out := blank(q.Rows, q.Cols)
	l.spoilBeforeWindows(step, rows)
	l.ForwardWithSinks(out, q, k, v, l.weights, l.kv, l.Plan(step))
	return out
}

// spoilBeforeWindows writes NaN to the positions that have just left each window, and
// gives the blocks before it an id that is in no pool.
func (l *layer) spoilBeforeWindows(step *attention.CommonMetadata, rows []attention.Row) {
	nan, size := slices.Repeat([]byte{0xff}, 4*l.layout.padded), l.spec.BlockSize
	step.BlockTable = slices.Clone(step.BlockTable)
	for i, r := range rows {
		first, blocks := l.spec.FirstVisible(r.Computed), step.Blocks(i)
		for position := max(0, first-2*pageSlots); position < first; position++ {
			slot := int(blocks[position/size])*size + position%size
			for head := range l.spec.KVHeads {
				l.layout.put(l.kv.(*kvCache).page(slot, head), slot%pageSlots, nan, nan)
			}
		}
		for j := range first / size {
			blocks[j] = math.MaxInt32
		}
	}
}

// reference runs a step on the oracle, with keys and values rounded as the cache
// rounds them. Unless attend is set, it only stores them.
func (l *layer) reference(oracle *attention.Reference, attend bool, rows ...attention.Row) []float32 {
	step, q, k, v := l.inputs(rows...)
	if !attend {
		step.NumActualReqs = 0
	}
	round := func(t device.Tensor) []float32 {
		return device.NewArray(l.layout.dtype, t.Cols, elements(t)).Float32s()
	}
	out := make([]float32, q.Len())
	oracle.Sinks = l.logits
	oracle.Forward(out, elements(q), round(k), round(v), step)
	return out
}

func row(computed, scheduled int) attention.Row {
	return attention.Row{Computed: computed, Scheduled: scheduled}
}

func TestAttentionMatchesTheReferenceInEveryState(t *testing.T) {
	steps := []struct {
		state attention.State
		rows  []attention.Row
	}{
		{attention.PrefillNoCache, []attention.Row{row(0, 14), row(0, 1)}},
		{attention.PrefillCacheHit, []attention.Row{row(14, 4), row(1, 2)}},
		{attention.DecodeOnly, []attention.Row{row(18, 1), row(3, 1)}},
		{attention.SpecDecoding, []attention.Row{{Computed: 19, Scheduled: 3, Drafts: 2}, row(4, 1)}},
		{attention.ChunkedPrefill, []attention.Row{row(22, 1), row(5, 3)}},
	}
	specs := []attention.Spec{
		newSpec(50, 1, 2, 1), newSpec(14, 2, 12, 5), newSpec(9, 3, 64, 16), newSpec(2, 2, 80, 24),
		newSpec(4, 1, 128, 128), newSpec(2, 1, 192, 8), newSpec(2, 1, 256, 32),
		windowed(newSpec(8, 2, 64, 16), 5, true), windowed(newSpec(2, 1, 256, 3), 2, false),
		windowed(newSpec(2, 2, 128, 16), 1, true), windowed(newSpec(3, 1, 6, 16), 0, true),
	}
	for _, set := range kernel.Available() {
		for _, dtype := range []plugin.DType{plugin.BFloat16, plugin.Float32} {
			for _, spec := range specs {
				t.Run(fmt.Sprint(set.Name(), "/", dtype, "/", spec.HeadSize, "/", spec.Window), func(t *testing.T) {
					l := newLayer(t, open(t, set, dtype, 2), spec, 1, newSequence(1, spec, 23), newSequence(4, spec, 8))
					oracle := attention.NewReference(spec, len(l.table))
					for _, step := range steps {
						require.Equal(t, step.state, attention.Classify(step.rows, step.state == attention.ChunkedPrefill))
						requireNear(t, l.reference(oracle, true, step.rows...), elements(l.run(step.rows...)), 1e-5)
					}
				})
			}
		}
	}
}

func TestAttentionMatchesTheReferenceAcrossSpans(t *testing.T) {
	for _, set := range kernel.Available() {
		for _, computed := range []int{spanLen - 3, 2*spanLen - 1, 4096} {
			spec := newSpec(2, 1, 20, 16)
			l := newLayer(t, open(t, set, plugin.Float16, 2), spec, 1, newSequence(1, spec, computed+6))
			oracle := attention.NewReference(spec, len(l.table))
			l.reference(oracle, false, row(0, computed))
			l.store(row(0, computed))

			for _, r := range []attention.Row{row(computed, 5), row(computed+5, 1)} {
				requireNear(t, l.reference(oracle, true, r), elements(l.run(r)), 1e-5)
				require.NotEmpty(t, l.plan.merges, "one long sequence is shared out by span")
			}
		}
	}
}

// The windows' starts cross the border of a span in some of the steps, and their ends in others.
func TestWindowsMatchTheReferenceAcrossSpans(t *testing.T) {
	for _, set := range kernel.Available() {
		for _, window := range []int{3, 16, spanLen, spanLen + 45} {
			for _, computed := range []int{2*spanLen - 9, 2*spanLen + window - 9} {
				spec := windowed(newSpec(2, 2, 4, 16), window, window%2 == 0)
				l := newLayer(t, open(t, set, plugin.Float16, 2), spec, 1, newSequence(1, spec, computed+21))
				oracle := attention.NewReference(spec, len(l.table))
				l.reference(oracle, false, row(0, computed))
				l.store(row(0, computed))
				for _, r := range []attention.Row{row(computed, 20), row(computed+20, 1)} {
					requireNear(t, l.reference(oracle, true, r), elements(l.run(r)), 1e-5)
				}
			}
		}
	}
}

// The keys are zero, so each position has the weight 1. The sinks have 3, 0 and e¹⁰⁰⁰.
func TestSinksTakeTheirShareOfTheWeight(t *testing.T) {
	s := sequence{q: tensor(3, random(1, 9)...), k: tensor(1, 0, 0, 0), v: tensor(1, 4, 6, 14)}
	l := newLayer(t, open(t, fastest(), plugin.Float32, 1), windowed(newSpec(3, 1, 1, 16), 2, true), 1, s)
	l.weights = []float32{float32(math.Log(3)), float32(math.Inf(-1)), 1000}
	requireNear(t, []float32{1, 4, 0, 2, 5, 0, 4, 10, 0}, elements(l.run(row(0, 3))), 1e-6)
}

func TestAttentionHasTheBitsOfAWholePrefill(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set := rapid.SampledFrom(kernel.Available()).Draw(t, "set")
		dtype := rapid.SampledFrom(floatTypes()).Draw(t, "dtype")
		kvHeads, group := rapid.IntRange(1, 2).Draw(t, "kvHeads"), rapid.IntRange(1, 7).Draw(t, "group")
		spec := newSpec(kvHeads*group, kvHeads, rapid.SampledFrom([]int{2, 12, 34}).Draw(t, "headSize"), 16)
		// The last positions are compared; those before them are only stored.
		count := rapid.IntRange(1, 30).Draw(t, "count")
		cached := rapid.SampledFrom([]int{0, 7, spanLen - 9, 2*spanLen - 5}).Draw(t, "cached")
		if set.Name() == "generic" { // It is slow under the race detector.
			spec, count, cached = newSpec(2, 1, 2, 16), min(count, 12), min(cached, spanLen-9)
		}
		spec = windowed(spec, rapid.SampledFrom([]int{0, 0, 0, 1, 2, 9, 16, 40, spanLen - 3, spanLen + 1}).Draw(t, "window"), rapid.Bool().Draw(t, "sinks"))
		seed := rapid.Uint64().Draw(t, "seed")
		subject, other := newSequence(seed, spec, cached+count), newSequence(seed+3, spec, 3*count)

		whole := newLayer(t, open(t, set, dtype, 1), spec, 0, subject)
		whole.store(row(0, cached))
		want := elements(whole.run(row(cached, count)))

		spec.BlockSize = rapid.SampledFrom([]int{1, 7, 16, 24, 32, 128}).Draw(t, "blockSize")
		l := newLayer(t, open(t, set, dtype, rapid.IntRange(1, 4).Draw(t, "threads")), spec, seed, other, subject)
		l.store(row(0, 0), row(0, cached))
		longest := rapid.SampledFrom([]int{1, 4, 30}).Draw(t, "longest")
		var got []float32
		for done, otherDone := 0, 0; done < count; {
			n, beside := rapid.IntRange(1, min(longest, count-done)).Draw(t, "chunk"), rapid.IntRange(0, 3).Draw(t, "beside")
			got = append(got, elements(l.run(row(otherDone, beside), row(cached+done, n)).Slice(beside, beside+n))...)
			done, otherDone = done+n, otherDone+beside
		}
		requireSameBits(t, want, got)
	})
}

// store fills the cache without attending.
func (l *layer) store(rows ...attention.Row) {
	step, q, k, v := l.inputs(rows...)
	step.NumActualReqs = 0
	l.Forward(q, q, k, v, l.kv, l.Plan(step))
}

func TestLaterNaNDoesNotReachEarlierTokens(t *testing.T) {
	for _, set := range kernel.Available() {
		spec := newSpec(1, 1, 4, 16)
		s := newSequence(1, spec, 5)
		l := newLayer(t, open(t, set, plugin.Float16, 1), spec, 1, s)
		want := l.run(row(0, 5))
		matrix(s.k).Row(3)[0], matrix(s.v).Row(3)[0] = float32(math.NaN()), float32(math.NaN())
		got := l.run(row(0, 5))
		requireSameBits(t, elements(want.Slice(0, 3)), elements(got.Slice(0, 3)))
		assert.True(t, math.IsNaN(float64(matrix(got).Row(4)[1])), "a NaN key must not be hidden from later tokens")
	}
}

func TestEarlierNaNDoesNotReachTokensPastItsWindow(t *testing.T) {
	for _, set := range kernel.Available() {
		spec := windowed(newSpec(1, 1, 4, 16), 2, false)
		s := newSequence(1, spec, 5)
		l := newLayer(t, open(t, set, plugin.Float16, 1), spec, 1, s)
		want := l.run(row(0, 5))
		matrix(s.k).Row(1)[0], matrix(s.v).Row(1)[0] = float32(math.NaN()), float32(math.NaN())
		requireSameBits(t, elements(want.Slice(3, 5)), elements(l.run(row(0, 5)).Slice(3, 5)))
	}
}

func TestHugeKeysAndValuesSaturate(t *testing.T) {
	for _, set := range kernel.Available() {
		s := sequence{q: tensor(2, 1, 0), k: tensor(2, 1e9, -1e9), v: tensor(2, 1e9, -70000)}
		l := newLayer(t, open(t, set, plugin.BFloat16, 1), newSpec(1, 1, 2, 16), 1, s)
		assert.Equal(t, []float32{65504, -65504}, elements(l.run(row(0, 1))))
	}
}

func TestPaddingIsNeitherStoredNorAttended(t *testing.T) {
	spec := newSpec(1, 1, 2, 16)
	s := sequence{q: tensor(2, 1, 1), k: tensor(2, 1, 1), v: tensor(2, 3, 4)}
	l := newLayer(t, open(t, fastest(), plugin.Float32, 1), spec, 1, s, newSequence(1, spec, 1))
	step, q, k, v := l.inputs(row(0, 1), row(0, 1))
	step.NumActualReqs, step.NumActualTokens, step.SeqLens[1], step.SlotMapping[1] = 1, 1, 0, attention.PaddingSlot
	out := blank(2, 2)
	l.Forward(out, q, k, v, l.kv, l.Plan(step))
	assert.Equal(t, []float32{3, 4, 0, 0}, elements(out))
}

func TestBlockOutsideThePoolIsAnError(t *testing.T) {
	spec := newSpec(1, 1, 2, 16)
	l := newLayer(t, open(t, fastest(), plugin.Float32, 1), spec, 1, newSequence(1, spec, 20))
	l.table[1] = 2
	l.run(row(0, 20))
	assert.EqualError(t, l.dev.Sync(), "block 2 is outside 0 to 1")
}

func TestPageBytesCountKeysAndPaddedValues(t *testing.T) {
	for _, c := range []struct {
		dtype plugin.DType
		spec  attention.Spec
		want  int64
	}{
		{plugin.BFloat16, newSpec(9, 3, 64, 16), 16 * 3 * (64 + 64) * 2},
		{plugin.Float32, newSpec(2, 2, 12, 5), 5 * 2 * (12 + 16) * 4},
	} {
		b, err := newBackend(open(t, fastest(), c.dtype, 1), c.spec, plugin.Config{})
		require.NoError(t, err)
		assert.Equal(t, attention.Layout{PageBytes: c.want}, b.Layout())
	}
}

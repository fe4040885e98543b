package cpu

import (
	"cmp"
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

// latentSpec picks a scale that spreads the scores by a few units.
func latentSpec(heads, rank, ropeSize, keySize, valueSize int) attention.LatentSpec {
	scale := float32(6 / math.Sqrt(float64(keySize+ropeSize)))
	return attention.LatentSpec{Heads: heads, Rank: rank, RoPESize: ropeSize, KeySize: keySize, ValueSize: valueSize, Scale: scale}
}

func deepSeek(heads int) attention.LatentSpec { return latentSpec(heads, 512, 64, 128, 128) }

func indexed(s attention.LatentSpec, topK, heads, size int) attention.LatentSpec {
	s.TopK, s.IndexHeads, s.IndexSize = topK, heads, size
	return s
}

// latentStack runs two requests through two layers, whose blocks are shuffled and start
// out full of NaNs. If they are sparse, only the first has an indexer.
type latentStack struct {
	*latentBackend
	up      [2]device.Array
	params  [2]attention.Weights
	caches  [2]attention.Cache
	table   []int32
	stride  int
	oracles [2]*attention.LatentReference
}

func newLatentStack(t require.TestingT, d *dev, spec attention.LatentSpec, blockSize, length int) *latentStack {
	b, err := newLatent(d, spec, plugin.Config{BlockSize: blockSize, MaxModelLen: length, MaxNumBatchedTokens: 2 * length})
	require.NoError(t, err)
	l := &latentStack{latentBackend: b.(*latentBackend), stride: ceilDiv(length, blockSize)}
	for _, id := range rand.New(rand.NewPCG(1, 0)).Perm(2 * l.stride) {
		l.table = append(l.table, int32(id))
	}
	for i := range l.up {
		up := random(uint64(i), spec.Heads*(spec.KeySize+spec.ValueSize)*spec.Rank)
		fastest().Scale(up, up, float32(math.Sqrt(3/float64(spec.Rank))))
		l.up[i] = device.NewArray(plugin.BFloat16, spec.Rank, up)
		l.params[i], err = b.NewWeights(l.up[i])
		require.NoError(t, err)
		l.caches[i], err = b.NewCache(len(l.table))
		require.NoError(t, err)
		spoil(l.caches[i].(*latentCache).latents.data)
		spoil(l.caches[i].(*latentCache).indexKeys.data)
		l.oracles[i] = attention.NewLatentReference(spec, l.up[i].As(d.dtype).Float32s())
	}
	return l
}

// inputs returns a step in which rows[i] is the share of request i. A token's inputs
// depend on its request and position. The indexer's are small integers, so its scores
// are exact, and many are tied.
func (l *latentStack) inputs(rows ...attention.Row) (*attention.CommonMetadata, attention.LatentInputs) {
	seed, s := uint64(0), &l.shape
	next := func(cols int, whole bool) device.Tensor {
		var values []float32
		seed++
		for i, r := range rows {
			for position := r.Computed; position < r.Computed+r.Scheduled; position++ {
				values = append(values, random(seed<<40|uint64(i)<<32|uint64(position), cols)...)
			}
		}
		for i := 0; whole && i < len(values); i++ {
			values[i] = float32(math.Round(2 * float64(values[i])))
		}
		return tensor(cols, values...)
	}
	in := attention.LatentInputs{Q: next(s.Heads*s.KeySize, false), QRoPE: next(s.Heads*s.RoPESize, false), Latent: next(s.Rank, false), KRoPE: next(s.RoPESize, false)}
	if s.TopK > 0 {
		in.IndexQ, in.IndexK, in.IndexWeights = next(s.IndexHeads*s.IndexSize, true), next(s.IndexSize, true), next(s.IndexHeads, true)
	}
	return describe(rows, l.spec.BlockSize, l.table, l.stride), in
}

func (l *latentStack) forward(step *attention.CommonMetadata, in attention.LatentInputs) (outs [2]device.Tensor) {
	plan := l.Plan(step)
	for i := range outs {
		outs[i] = blank(in.Q.Rows, l.shape.Heads*l.shape.ValueSize)
		l.Forward(outs[i], in, l.params[i], l.caches[i], plan)
		in.IndexQ, in.IndexK, in.IndexWeights = device.Tensor{}, device.Tensor{}, device.Tensor{}
	}
	return outs
}

// storing returns a step that fills the caches without attending.
func (l *latentStack) storing(rows ...attention.Row) (*attention.CommonMetadata, attention.LatentInputs) {
	step, in := l.inputs(rows...)
	step.NumActualReqs = 0
	return step, in
}

// reference runs a step on the oracles, with rows rounded as the cache rounds them.
func (l *latentStack) reference(step *attention.CommonMetadata, in attention.LatentInputs) (outs [2][]float32) {
	round := func(t device.Tensor) []float32 {
		return device.NewArray(l.layout.dtype, t.Cols, elements(t)).Float32s()
	}
	var chosen [][]int
	if l.shape.TopK > 0 {
		chosen = l.oracles[0].Select(elements(in.IndexQ), elements(in.IndexK), elements(in.IndexWeights), step)
	}
	for i, oracle := range l.oracles {
		outs[i] = make([]float32, in.Q.Rows*l.shape.Heads*l.shape.ValueSize)
		oracle.Forward(outs[i], elements(in.Q), elements(in.QRoPE), round(in.Latent), round(in.KRoPE), chosen, step)
	}
	return outs
}

func (l *latentStack) requireReference(t *testing.T, step *attention.CommonMetadata, in attention.LatentInputs) {
	got := l.forward(step, in)
	for i, want := range l.reference(step, in) {
		requireNear(t, want, elements(got[i]), 1e-5)
	}
}

func TestLatentMatchesTheReferenceInEveryState(t *testing.T) {
	steps := [][]attention.Row{
		{row(0, 14), row(0, 1)}, {row(14, 4), row(1, 2)}, {row(18, 1), row(3, 1)}, {row(19, 3), row(4, 1)}, {row(22, 1), row(5, 3)},
	}
	specs := map[int]attention.LatentSpec{ // By block size.
		16: deepSeek(2), 5: latentSpec(3, 21, 6, 11, 13), 1: latentSpec(50, 3, 2, 1, 1),
		32: indexed(latentSpec(1, 512, 64, 192, 256), 16, 32, 128), 7: indexed(latentSpec(3, 21, 6, 11, 13), 6, 15, 10),
		2: indexed(latentSpec(2, 16, 2, 4, 4), 1, 1, 1), 128: indexed(latentSpec(2, 16, 2, 4, 4), 2048, 2, 4),
	}
	for _, set := range kernel.Available() {
		for _, dtype := range []plugin.DType{plugin.BFloat16, plugin.Float32} {
			for blockSize, spec := range specs {
				t.Run(fmt.Sprint(set.Name(), "/", dtype, "/", blockSize), func(t *testing.T) {
					l := newLatentStack(t, open(t, set, dtype, 2), spec, blockSize, 23)
					for _, rows := range steps {
						step, in := l.inputs(rows...)
						l.requireReference(t, step, in)
					}
				})
			}
		}
	}
}

// The first step has several passes, and its last request is padding. One TopK is reached
// within that step, and one has more than a span.
func TestLatentMatchesTheReferenceAcrossSpansAndPasses(t *testing.T) {
	const computed, tokens = 2*spanLen - 20, latentPassTokens + 3
	for _, set := range kernel.Available() {
		for _, topK := range []int{0, spanLen + 5, computed + 9} {
			spec := latentSpec(2, 5, 2, 3, 3)
			if topK > 0 {
				spec = indexed(spec, topK, 2, 3)
			}
			l := newLatentStack(t, open(t, set, plugin.Float16, 2), spec, 16, computed+tokens+1)
			l.forward(l.storing(row(0, computed)))
			l.reference(l.storing(row(0, computed)))

			step, in := l.inputs(row(computed, tokens), row(0, 1))
			step.NumActualReqs, step.NumActualTokens, step.SeqLens[1], step.SlotMapping[tokens] = 1, tokens, 0, attention.PaddingSlot
			l.requireReference(t, step, in)
			step, in = l.inputs(row(computed+tokens, 1))
			l.requireReference(t, step, in)
			require.NotEmpty(t, l.plan.merges, "one long sequence is shared out by span")
		}
	}
}

func TestLatentHasTheBitsOfAWholePrefill(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set, dtype := rapid.SampledFrom(kernel.Available()).Draw(t, "set"), rapid.SampledFrom(floatTypes()).Draw(t, "dtype")
		size := rapid.SampledFrom([]int{2, 16, 19})
		spec := latentSpec(rapid.SampledFrom([]int{1, 3, 7}).Draw(t, "heads"), size.Draw(t, "rank"), 2, size.Draw(t, "keySize"), size.Draw(t, "valueSize"))
		// The last positions are compared; those before them are only stored.
		count, cached := rapid.IntRange(1, 20).Draw(t, "count"), rapid.SampledFrom([]int{0, 7, spanLen - 9, spanLen + 30}).Draw(t, "cached")
		besides := []int{0, 0, 1, 3, latentPassTokens - 2}
		if set.Name() == "generic" { // It is slow under the race detector.
			spec, count, besides = latentSpec(1, 2, 2, 2, 2), min(count, 8), besides[:4]
		}
		if topK := rapid.SampledFrom([]int{0, 0, 1, 9, spanLen - 3, spanLen + 1}).Draw(t, "topK"); topK > 0 {
			spec = indexed(spec, topK, 7, 3)
		}
		length := cached + count + latentPassTokens
		run := func(l *latentStack, beside, from, n int) (outs [2][]float32) {
			step, in := l.inputs(row(0, beside), row(from, n))
			if spec.TopK > 0 { // Thirds make the scores inexact, so the order of their sums breaks ties.
				set.Scale(elements(in.IndexQ), elements(in.IndexQ), 1.0/3)
			}
			for i, out := range l.forward(step, in) {
				outs[i] = elements(out.Slice(beside, beside+n))
			}
			return outs
		}
		whole := newLatentStack(t, open(t, set, dtype, 1), spec, 16, length)
		whole.forward(whole.storing(row(0, 0), row(0, cached)))
		want := run(whole, 0, cached, count)

		blockSize := rapid.SampledFrom([]int{1, 7, 16, 128}).Draw(t, "blockSize")
		l := newLatentStack(t, open(t, set, dtype, rapid.IntRange(1, 4).Draw(t, "threads")), spec, blockSize, length)
		l.forward(l.storing(row(0, 0), row(0, cached)))
		for done, cols := 0, spec.Heads*spec.ValueSize; done < count; {
			n := rapid.IntRange(1, count-done).Draw(t, "chunk")
			for i, got := range run(l, rapid.SampledFrom(besides).Draw(t, "beside"), cached+done, n) {
				requireSameBits(t, want[i][done*cols:][:n*cols], got)
			}
			done += n
		}
	})
}

func TestTheHighestScoresAreChosenWithTiesToTheLowestIndex(t *testing.T) {
	special := []float32{0, float32(math.Copysign(0, -1)), 1, 1.0000001, -1, float32(math.Inf(1)), float32(math.Inf(-1)), float32(math.NaN())}
	rapid.Check(t, func(t *rapid.T) {
		scores := rapid.SliceOfN(rapid.OneOf(rapid.SampledFrom(special), rapid.Float32()), 1, 60).Draw(t, "scores")
		want := make([]int32, len(scores))
		for i := range want {
			want[i] = int32(i)
		}
		slices.SortStableFunc(want, func(a, b int32) int { return cmp.Compare(scores[b], scores[a]) })
		got := make([]int32, rapid.IntRange(1, len(scores)).Draw(t, "k"))
		selectHighest(got, scores)
		require.Equal(t, slices.Sorted(slices.Values(want[:len(got)])), got)
	})
}

// Only position 1 has a positive score, so the tokens after it choose it and position 0.
func TestNaNAtAPositionNotChosenDoesNoHarm(t *testing.T) {
	for _, set := range kernel.Available() {
		l := newLatentStack(t, open(t, set, plugin.Float16, 1), indexed(latentSpec(1, 4, 2, 2, 2), 2, 1, 1), 16, 5)
		step, in := l.inputs(row(0, 5))
		in.IndexQ, in.IndexK, in.IndexWeights = tensor(1, 1, 1, 1, 1, 1), tensor(1, -3, 2, -1, 0, -2), tensor(1, 1, 1, 1, 1, 1)
		want := l.forward(step, in)
		assert.Equal(t, []int32{0, 1}, l.plan.choices.of(4))
		matrix(in.Latent).Row(2)[0] = float32(math.NaN())
		requireSameBits(t, elements(want[1]), elements(l.forward(step, in)[1]))
	}
}

func TestLatentCacheTakesWhatItsValuesNeed(t *testing.T) {
	for _, c := range []struct {
		dtype    plugin.DType
		spec     attention.LatentSpec
		perToken int64
	}{
		{plugin.BFloat16, deepSeek(128), 576 * 2},
		{plugin.Float32, deepSeek(16), 576 * 4},
		{plugin.Float16, indexed(deepSeek(128), 2048, 64, 128), (576 + 128) * 2},
	} {
		d := open(t, fastest(), c.dtype, 1)
		b, err := newLatent(d, c.spec, plugin.Config{BlockSize: 5, MaxModelLen: 50, MaxNumBatchedTokens: 1})
		require.NoError(t, err)
		assert.Equal(t, attention.Layout{PageBytes: 5 * c.perToken}, b.Layout())
		before := d.sparse.Used()
		_, err = b.NewCache(10)
		require.NoError(t, err)
		assert.Equal(t, 50*c.perToken, d.sparse.Used()-before)
	}
}

func TestLatentBlockOutsideThePoolIsAnError(t *testing.T) {
	l := newLatentStack(t, open(t, fastest(), plugin.Float32, 1), latentSpec(1, 2, 2, 2, 2), 16, 20)
	l.table[1] = 4
	l.forward(l.inputs(row(0, 20)))
	assert.EqualError(t, l.dev.Sync(), "block 4 is outside 0 to 3")
}

func TestLatentAllocatesNothing(t *testing.T) {
	for _, set := range kernel.Available() {
		for _, spec := range []attention.LatentSpec{latentSpec(2, 5, 2, 3, 3), indexed(latentSpec(2, 5, 2, 3, 3), 20, 2, 3)} {
			l := newLatentStack(t, open(t, set, plugin.BFloat16, 2), spec, 16, 600)
			// AllocsPerRun does not count its first run, so the second must need no more room.
			var steps [2]*attention.CommonMetadata
			var ins [2]attention.LatentInputs
			steps[0], ins[0] = l.inputs(row(0, 1))
			steps[1], ins[1] = l.inputs(row(0, 60), row(590, 1))
			out, i := blank(61, 6), 0
			assert.Zero(t, testing.AllocsPerRun(1, func() {
				l.Forward(out, ins[i], l.params[0], l.caches[0], l.Plan(steps[i]))
				i++
			}), set.Name())
		}
	}
}

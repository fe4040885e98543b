package cpu

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// packed holds the operands of bidirectional attention.
type packed struct {
	spec    device.BidirectionalSpec
	q, k, v device.Tensor
	ends    []int32
}

func endsOf(lengths []int) (ends []int32, rows int) {
	for _, n := range lengths {
		rows += n
		ends = append(ends, int32(rows))
	}
	return ends, rows
}

func newPacked(heads, headSize int, lengths ...int) packed {
	ends, rows := endsOf(lengths)
	operand := func(seed uint64) device.Tensor { return tensor(heads*headSize, random(seed, rows*heads*headSize)...) }
	return packed{device.BidirectionalSpec{Heads: heads, HeadSize: headSize, Scale: 0.7, MaxTokens: rows}, operand(1), operand(2), operand(3), ends}
}

func (p packed) attend(t require.TestingT, e device.Encoder) device.Tensor {
	a, err := e.NewBidirectional(p.spec)
	require.NoError(t, err)
	out := blank(p.q.Rows, p.q.Cols)
	e.AttendBidirectional(out, p.q, p.k, p.v, a, p.ends)
	return out
}

func TestBidirectionalAttentionMatchesItsDefinition(t *testing.T) {
	for _, p := range []packed{
		newPacked(3, 32, 1, 5, 16, 17, 70), newPacked(2, 72, 64, 3), newPacked(2, 80, 33), newPacked(1, 64, 100),
		newPacked(2, 5, 7, 20), newPacked(1, 8, 2, 801),
	} {
		want := p.attend(t, portable.New(open(t, fastest(), plugin.Float32, 1)))
		for _, set := range kernel.Available() {
			requireNear(t, elements(want), elements(p.attend(t, open(t, set, plugin.BFloat16, 2))), 3e-6)
		}
	}
}

func TestTheHighestScoreWinsFromAnySpan(t *testing.T) {
	const rows = 3 * encoderSpan
	// Key i is 1000 + i, and value i is i. A query of 1 picks the last, and one of -1 the first.
	keys, values := make([]float32, rows), make([]float32, rows)
	for i := range rows {
		keys[i], values[i] = float32(1000+i), float32(i)
	}
	p := packed{
		device.BidirectionalSpec{Heads: 1, HeadSize: 1, Scale: 200, MaxTokens: rows},
		tensor(1, slices.Repeat([]float32{1, -1}, rows/2)...), tensor(1, keys...), tensor(1, values...), []int32{rows},
	}
	for _, set := range kernel.Available() {
		requireNear(t, slices.Repeat([]float32{rows - 1, 0}, rows/2), elements(p.attend(t, open(t, set, plugin.Float32, 1))), 0)
	}
}

func TestASequenceHasTheSameBitsInAnyBatch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		set, lengths := rapid.SampledFrom(kernel.Available()).Draw(t, "set"), rapid.SliceOfN(rapid.IntRange(1, 70), 1, 4).Draw(t, "lengths")
		chosen := rapid.IntRange(0, len(lengths)-1).Draw(t, "chosen")
		heads, size := rapid.IntRange(1, 3).Draw(t, "heads"), rapid.SampledFrom([]int{6, 32, 72}).Draw(t, "size")
		if set.Name() != "generic" && rapid.IntRange(0, 9).Draw(t, "long") == 9 {
			lengths[chosen], heads, size = lengths[chosen]+400, 1, 8
		}
		batch := newPacked(heads, size, lengths...)
		end := int(batch.ends[chosen])
		first := end - lengths[chosen]
		// Not even a NaN may cross from a neighbour.
		for _, m := range []device.Tensor{batch.k, batch.v} {
			copy(elements(m), elements(blank(first, m.Cols)))
			copy(elements(m.Slice(end, m.Rows)), elements(blank(m.Rows-end, m.Cols)))
		}
		alone := packed{batch.spec, batch.q.Slice(first, end), batch.k.Slice(first, end), batch.v.Slice(first, end), []int32{int32(end - first)}}
		got := batch.attend(t, open(t, set, plugin.Float32, rapid.IntRange(1, 4).Draw(t, "threads")))
		requireSameBits(t, elements(alone.attend(t, open(t, set, plugin.Float32, 1))), elements(got.Slice(first, end)))
	})
}

func TestGELUIsWithinAMillionthOfItsDefinition(t *testing.T) {
	values := []float32{-1e30, -1e4, -50, 0, 1e-20, 50, 1e4, 3e38}
	for i := -8000; i <= 8000; i++ {
		values = append(values, float32(i)/997)
	}
	x, want, got := tensor(len(values), values...), blank(1, len(values)), blank(1, len(values))
	for _, set := range kernel.Available() {
		d := open(t, set, plugin.Float32, 1)
		for _, approximate := range []bool{false, true} {
			portable.New(d).GELU(want, x, approximate)
			d.GELU(got, x, approximate)
			requireNear(t, elements(want), elements(got), 1e-6)
		}
	}
}

func TestWriteFillsOnlyItsRows(t *testing.T) {
	x := tensor(2, 1, 2, 3, 4, 5, 6)
	open(t, fastest(), plugin.BFloat16, 1).Write(x.Slice(1, 2), []float32{7, 8})
	assert.Equal(t, []float32{1, 2, 7, 8, 5, 6}, elements(x))
}

func TestAnEncodersStepAllocatesNothing(t *testing.T) {
	d, p := open(t, fastest(), plugin.BFloat16, 2), newPacked(2, 32, 300, 300)
	a, err := d.NewBidirectional(p.spec)
	require.NoError(t, err)
	out := blank(p.q.Rows, p.q.Cols)
	singles, _ := endsOf(slices.Repeat([]int{1}, p.q.Rows))
	// The first run is a warm-up, which is not counted.
	steps := [][]int32{{600}, singles}
	assert.Zero(t, testing.AllocsPerRun(1, func() {
		d.AttendBidirectional(out, p.q, p.k, p.v, a, steps[0])
		d.GELU(out, p.q, false)
		d.Write(out, elements(p.q))
		steps = steps[1:]
	}))
}

//go:build linux && cgo

package ascend

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
	"github.com/belay-engine/belay/worker"
)

// evenEnds cuts rows into sequences of that length.
func evenEnds(rows, length int) (ends []int32) {
	for end := length; end <= rows; end += length {
		ends = append(ends, int32(end))
	}
	return ends
}

func TestBidirectionalAttentionTakesMoreSequencesThanTheOperator(t *testing.T) {
	b := newBench(t, plugin.BFloat16)
	ends := evenEnds(2*maxStepSeqs, 2)
	ends = append(ends, 2*maxStepSeqs+5, 2*maxStepSeqs+6, 2*maxStepSeqs+70)
	spec := device.BidirectionalSpec{Heads: 1, HeadSize: 64, Scale: 0.125, MaxTokens: int(slices.Max(ends))}
	x := b.upload(64, b.random((spec.MaxTokens+2)*64))
	var results [][]float32
	for _, ops := range []device.Encoder{portable.New(b.dev), b.dev} {
		a, err := ops.NewBidirectional(spec)
		require.NoError(t, err)
		out := b.empty(spec.MaxTokens, 64)
		ops.AttendBidirectional(out, x.Slice(0, out.Rows), x.Slice(1, out.Rows+1), x.Slice(2, out.Rows+2), a, ends)
		results = append(results, b.read(out))
	}
	b.compare(results[0], results[1])
	assert.EqualValues(t, 1+2, simtest.Counter("aclnnFusedInferAttentionScoreV3"), "the probe, and two calls")
}

func TestProfilingSizesATowersAttention(t *testing.T) {
	t.Setenv("BELAY_SIM_NO_MATH", "1")
	b := newBench(t, plugin.Float16)
	const rows, heads, size = 1 << 16, 16, 128
	a, err := b.dev.NewBidirectional(device.BidirectionalSpec{Heads: heads, HeadSize: size, Scale: 0.1, MaxTokens: rows})
	require.NoError(t, err)
	x, out := b.empty(rows, heads*size), b.empty(rows, heads*size)
	launches := simtest.Counter("launches")
	require.NoError(t, b.dev.Profile(func() error {
		b.dev.AttendBidirectional(out, x, x, x, a, []int32{rows})
		b.dev.AttendBidirectional(out, x, x, x, a, evenEnds(rows, 64))
		return nil
	}))
	assert.Equal(t, launches, simtest.Counter("launches"))
	mallocs, mixed := simtest.Counter("mallocs"), append(evenEnds(rows/2, 4), rows)
	b.dev.AttendBidirectional(out, x, x, x, a, mixed)
	assert.Zero(t, testing.AllocsPerRun(1, func() { b.dev.AttendBidirectional(out, x, x, x, a, mixed) }))
	require.NoError(t, b.dev.Sync())
	assert.Equal(t, mallocs, simtest.Counter("mallocs"))
}

func TestAnEncoderThatCANNCannotRunIsRefusedAtLoad(t *testing.T) {
	for _, c := range []struct {
		name, plainAverage string
		size, tokens       int
		want               string
	}{
		{"plain average", "1", 64, 512, "wrong without a mask: it gives 0.125 in place of 1, where the plain average of the values is 0.125"},
		{"wide heads", "0", 256, 512, "does not take an encoder's 2 heads of size 256"},
		{"many rows", "0", 64, maxStepTokens + 1, "up to 1048577 rows"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Setenv("BELAY_SIM_PLAIN_AVERAGE", c.plainAverage)
			_, err := openSim(t, plugin.BFloat16).NewBidirectional(device.BidirectionalSpec{Heads: 2, HeadSize: c.size, Scale: 0.2, MaxTokens: c.tokens})
			require.ErrorIs(t, err, plugin.ErrRefused)
			assert.ErrorContains(t, err, c.want)
		})
	}
}

func TestAModelWithoutACacheIsConfiguredAndStaged(t *testing.T) {
	const rows = 1 << 16
	p := simPlatform(t)
	cfg := plugin.Config{DType: plugin.Float16, EnforceEager: true, MaxNumSeqs: 256, MaxNumBatchedTokens: rows}
	changes, err := p.Configure(&cfg, worker.ModelShape{HiddenSize: 384, VocabSize: 30522})
	require.NoError(t, err)
	assert.Empty(t, changes)
	d, err := p.Open(cfg)
	require.NoError(t, err)
	defer closeCleanly(t, d.Close)
	executor, err := newGraphRunner(d, nil, cfg)
	require.NoError(t, err)
	assert.Nil(t, executor)

	// An adapter for further indices may have no logits, and may be given only some arrays.
	a, err := newAdapter(d, nil, worker.BatchShape{MaxNumBatchedTokens: rows})
	require.NoError(t, err)
	indices := slices.Repeat([]int32{2, 0}, rows/2)
	assert.Equal(t, rows, a.Stage(&worker.Inputs{Attention: attention.CommonMetadata{Positions: indices}}).Positions.Rows)
	require.NoError(t, d.Sync())
	table, err := d.Upload(array(1, []float32{5, 6, 7}))
	require.NoError(t, err)
	out, err := d.NewTensor(rows, 1)
	require.NoError(t, err)
	d.Gather(out, table, a.Stage(&worker.Inputs{Tokens: indices}).Tokens)
	got, err := d.Read(out)
	require.NoError(t, err)
	assert.True(t, slices.Equal(slices.Repeat([]float32{7, 5}, rows/2), got))
}

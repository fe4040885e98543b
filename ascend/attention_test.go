//go:build linux && cgo

package ascend

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// layer is one attention layer on the device, beside the reference.
type layer struct {
	bench
	spec      attention.Spec
	backend   attention.Backend
	adapter   worker.BatchAdapter
	cache     *kvCache
	reference *attention.Reference
}

func newLayer(b bench, heads, kvHeads, headSize, numBlocks int, decode string) *layer {
	l := &layer{bench: b, spec: attention.Spec{
		Heads: heads, KVHeads: kvHeads, HeadSize: headSize, Layers: 1, Scale: float32(1 / math.Sqrt(float64(headSize))),
		BlockSize: blockSize, MaxNumSeqs: 8, MaxNumBatchedTokens: 4096, MaxModelLen: numBlocks * blockSize,
	}}
	var err error
	l.backend, err = newBackend(b.dev, l.spec, plugin.Config{AdditionalConfig: `{"decode_attention":"` + decode + `"}`})
	require.NoError(b, err)
	l.adapter, err = newAdapter(b.dev, l.backend, worker.BatchShape{
		MaxNumSeqs: 8, MaxNumBatchedTokens: 4096, MaxLogitsRows: 8, BlockTableStride: numBlocks,
	})
	require.NoError(b, err)
	cache, err := l.backend.NewCache(numBlocks)
	require.NoError(b, err)
	l.cache, l.reference = cache.(*kvCache), attention.NewReference(l.spec, numBlocks)
	return l
}

// request is one request's share of a step.
type request struct {
	computed, scheduled int
	blocks              []int32
}

func (l *layer) describe(state attention.State, padding int, requests ...request) *worker.Inputs {
	stride := l.spec.MaxModelLen / blockSize
	m := attention.CommonMetadata{
		State: state, NumReqs: len(requests) + padding, NumActualReqs: len(requests),
		QueryStartLoc: []int32{0}, BlockSize: blockSize, BlockTableStride: stride,
	}
	m.BlockTable = make([]int32, m.NumReqs*stride)
	for i, r := range requests {
		length := r.computed + r.scheduled
		for p := r.computed; p < length; p++ {
			m.Positions = append(m.Positions, int32(p))
			m.SlotMapping = append(m.SlotMapping, r.blocks[p/blockSize]*blockSize+int32(p%blockSize))
		}
		m.QueryStartLoc, m.SeqLens = append(m.QueryStartLoc, int32(len(m.Positions))), append(m.SeqLens, int32(length))
		m.MaxSeqLen = max(m.MaxSeqLen, length)
		copy(m.Blocks(i), r.blocks)
	}
	m.NumActualTokens, m.NumInputTokens = len(m.Positions), len(m.Positions)+padding
	for range padding {
		m.Positions, m.SlotMapping = append(m.Positions, 0), append(m.SlotMapping, attention.PaddingSlot)
		m.QueryStartLoc, m.SeqLens = append(m.QueryStartLoc, int32(len(m.Positions))), append(m.SeqLens, 0)
	}
	return &worker.Inputs{Attention: m}
}

// check runs a step on random values. It compares the ends of each request, and
// a sample of the tokens between: the reference is too slow for all of them.
func (l *layer) check(state attention.State, padding int, requests ...request) {
	l.Helper()
	in := l.describe(state, padding, requests...)
	step := &in.Attention
	tokens, qCols, kvCols := step.NumInputTokens, l.spec.Heads*l.spec.HeadSize, l.spec.KVHeads*l.spec.HeadSize
	q, k, v := l.random(tokens*qCols), l.random(tokens*kvCols), l.random(tokens*kvCols)
	out := l.empty(tokens, qCols)
	l.adapter.Stage(in)
	l.backend.Forward(out, l.upload(qCols, q), l.upload(kvCols, k), l.upload(kvCols, v), l.cache, l.backend.Plan(step))
	got := l.read(out)

	l.reference.Forward(nil, nil, k, v, &attention.CommonMetadata{SlotMapping: step.SlotMapping})
	want := make([]float32, qCols)
	for i, r := range requests {
		for j := range r.scheduled {
			if j > 2 && j < r.scheduled-3 && j%(1+r.scheduled/8) != 0 {
				continue
			}
			one := l.describe(state, 0, request{r.computed + j, 1, r.blocks}).Attention
			one.SlotMapping = nil
			at := (int(step.QueryStartLoc[i]) + j) * qCols
			l.reference.Forward(want, q[at:at+qCols], nil, nil, &one)
			l.near(want, got[at:at+qCols])
		}
	}
}

func TestAttentionMatchesTheReferenceInEveryState(t *testing.T) {
	for _, c := range []struct {
		heads, kvHeads, headSize int
		decode                   string
	}{
		{6, 2, 64, decodeFused}, {6, 2, 64, decodePaged},
		{2, 2, 128, decodeFused}, {4, 1, 128, decodePaged},
		{2, 1, 192, decodeFused},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			inEachDType(t, func(b bench) {
				l := newLayer(b, c.heads, c.kvHeads, c.headSize, 9, c.decode)
				long, short, sharing, late := []int32{7, 2}, []int32{4}, []int32{7, 0}, []int32{8}
				l.check(attention.PrefillNoCache, 0, request{0, 127, long}, request{0, 1, short})
				l.check(attention.DecodeOnly, 0, request{127, 1, long}, request{1, 1, short})
				l.check(attention.DecodeOnly, 0, request{2, 1, short}, request{128, 1, long})
				l.check(attention.PrefillCacheHit, 0, request{128, 9, sharing})
				l.check(attention.ChunkedPrefill, 0, request{129, 1, long}, request{137, 20, sharing}, request{0, 5, late})
				l.check(attention.SpecDecoding, 0, request{130, 4, long}, request{3, 1, short}, request{5, 3, late})
			})
		})
	}
}

func TestChunksPastTheMaskSize(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16), 1, 1, 64, 33, decodeFused)
	var blocks []int32
	for _, id := range l.rng.Perm(33) {
		blocks = append(blocks, int32(id))
	}
	for _, length := range []int{2047, 2048, 2049} {
		l.check(attention.PrefillNoCache, 0, request{0, length, blocks})
	}
	l.check(attention.ChunkedPrefill, 0, request{2049, 2049, blocks})
	l.check(attention.DecodeOnly, 0, request{4098, 1, blocks})
}

func TestPaddingWritesOnlyToTheSpareBlock(t *testing.T) {
	for _, decode := range []string{decodeFused, decodePaged} {
		t.Run(decode, func(t *testing.T) {
			const numBlocks, width = 3, 64
			l := newLayer(newBench(t, plugin.BFloat16), 2, 1, width, numBlocks, decode)
			pool := func() []float32 {
				return slices.Concat(l.read(l.cache.keys.Slice(0, numBlocks*blockSize)), l.read(l.cache.values.Slice(0, numBlocks*blockSize)))
			}
			spare := func(t device.Tensor) []float32 { return l.read(t.Slice(numBlocks*blockSize, t.Rows)) }
			first, second := []int32{0, 2}, []int32{1}
			l.check(attention.PrefillNoCache, 0, request{0, 130, first}, request{0, 3, second})
			before, blank := pool(), spare(l.cache.keys)

			l.check(attention.DecodeOnly, 8)
			assert.Equal(t, before, pool())
			assert.NotEqual(t, blank, spare(l.cache.keys))
			assert.NotEqual(t, blank, spare(l.cache.values))

			l.check(attention.DecodeOnly, 1, request{3, 1, second})
			// The real requests alone read as many blocks as the pool has.
			l.check(attention.DecodeOnly, 6, request{130, 1, first}, request{4, 1, second})
		})
	}
}

func TestOnlyTheNeededColumnsOfTheBlockTableAreStaged(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16), 1, 1, 64, 40, decodeFused)
	in := l.describe(attention.DecodeOnly, 1, request{5, 1, []int32{9}}, request{128, 1, []int32{30, 4}})
	l.adapter.Stage(in)
	table := in.Attention.Device.BlockTable
	assert.Equal(t, [2]int{3, 2}, [2]int{table.Rows, table.Cols})
	assert.Equal(t, []int32{9, 0, 30, 4, 40, 0}, l.adapter.(*adapter).table.host[:table.Len()])
}

//go:build linux && cgo

package ascend

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func TestAttentionMatchesTheReferenceInEveryState(t *testing.T) {
	for _, c := range []struct {
		heads, kvHeads, headSize int
		decode                   string
	}{
		{6, 2, 64, decodeFused}, {6, 2, 64, decodePaged},
		{4, 2, 128, decodeFused}, {4, 1, 128, decodePaged},
		{2, 2, 192, decodeFused},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			inEachDType(t, func(b bench) {
				newLayer(b.trial, heads(c.heads, c.kvHeads, c.headSize), 9, c.decode).everyState()
				assert.Equal(b, c.decode == decodePaged, simtest.Counter("aclnnIncreFlashAttentionV4") > 0)
			})
		})
	}
}

func TestSharedBlocksAreLimitedOnlyWhereTheOperatorCountsThem(t *testing.T) {
	for _, c := range []struct {
		release, decode string
		most            int
	}{{"8.5.0", decodeFused, 8}, {"9.1.0", decodeFused, 0}, {"9.1.0", decodePaged, 8}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Setenv("BELAY_SIM_VERSION", c.release)
			t.Run("limit", func(t *testing.T) {
				cfg := llama(t, 4, 8)
				cfg.AdditionalConfig = options{decodeAttention: c.decode}.String()
				assert.Equal(t, c.most, loadWorker(t, cfg).limits.MaxBlocksPerStep)
			})
			checkSharedBlocks(newBench(t, plugin.BFloat16).trial)
		})
	}
}

func TestChunksPastTheMaskSize(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16).trial, heads(1, 1, 64), 79, decodeFused)
	var blocks []int32
	for _, id := range l.rng.Perm(79) {
		blocks = append(blocks, int32(id))
	}
	for _, length := range []int{2047, 2048, 2049} {
		l.step(attention.PrefillNoCache, 0, request{0, length, blocks})
	}
	l.step(attention.ChunkedPrefill, 0, request{2049, 2049, blocks})
	l.step(attention.DecodeOnly, 0, request{4098, 1, blocks})
	l.step(attention.ChunkedPrefill, 0, request{9990, 11, blocks}) // Both caches hold zeros in between.
}

func TestPaddingWritesOnlyToTheSpareBlock(t *testing.T) {
	for _, decode := range []string{decodeFused, decodePaged} {
		t.Run(decode, func(t *testing.T) {
			const numBlocks, slots = 3, 3 * blockSize
			l := newLayer(newBench(t, plugin.BFloat16).trial, heads(2, 1, 64), numBlocks, decode)
			cache := l.cache.(*kvCache)
			pool := func() []float32 {
				return slices.Concat(l.read(cache.keys.Slice(0, slots)), l.read(cache.values.Slice(0, slots)))
			}
			spare := func(t device.Tensor) []float32 { return l.read(t.Slice(slots, slots+blockSize)) }
			first, second := []int32{0, 2}, []int32{1}
			l.step(attention.PrefillNoCache, 0, request{0, 130, first}, request{0, 3, second})
			before, blank := pool(), spare(cache.keys)

			l.step(attention.DecodeOnly, 4)
			assert.Equal(t, before, pool())
			assert.NotEqual(t, blank, spare(cache.keys))
			assert.NotEqual(t, blank, spare(cache.values))

			l.step(attention.DecodeOnly, 1, request{3, 1, second})
			// The real requests alone read as many blocks as the pool has.
			l.step(attention.DecodeOnly, 3, request{130, 1, first}, request{4, 1, second})
		})
	}
}

func TestTheStagedTableIsNarrowUnlessAGraphMayReadIt(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16).trial, heads(1, 1, 64), 3, decodeFused)
	for state, want := range map[attention.State][]int32{
		attention.ChunkedPrefill: {1, 0, 2, 1, 3, 0},
		attention.DecodeOnly:     {1, 0, 0, 2, 1, 0, 3, 0, 0},
	} {
		in := l.describe(state, 1, request{5, 1, []int32{1}}, request{128, 1, []int32{2, 1}})
		l.adapter.Stage(in)
		table := in.Attention.Device.BlockTable
		assert.Equal(t, 3, table.Rows)
		assert.Equal(t, want, l.adapter.(*adapter).pool.table.host[:table.Len()])
	}
}

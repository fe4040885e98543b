//go:build linux && cgo

package ascend

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker"
)

func deepSeek(heads int) attention.LatentSpec {
	return attention.LatentSpec{Heads: heads, KeySize: 128, ValueSize: 128}
}

func glm(heads int) attention.LatentSpec {
	return attention.LatentSpec{Heads: heads, KeySize: 192, ValueSize: 256}
}

func indexed(spec attention.LatentSpec, heads, topK int) attention.LatentSpec {
	spec.IndexHeads, spec.TopK = heads, topK
	return spec
}

// latentCase is a cache group on a release of the stand-in.
type latentCase struct {
	release string
	dtype   plugin.DType
	spec    attention.LatentSpec
}

// run holds what try does to the self-test's bound.
func (c latentCase) run(t *testing.T, numBlocks int, try func(*testing.T, *latentLayers)) {
	s := c.spec
	t.Run(fmt.Sprintf("%s %s %dx%d top %d by %d", c.release, c.dtype, s.Heads, s.KeySize, s.TopK, s.IndexHeads), func(t *testing.T) {
		t.Setenv("BELAY_SIM_VERSION", c.release)
		result := check{"", latentRoundings, func(trial *trial) {
			l := newLatentLayers(trial, s, numBlocks)
			require.NoError(t, l.err)
			try(t, l)
		}}.run(openSim(t, c.dtype))
		require.NoError(t, result.Err)
		t.Logf("the error is %.1f roundings", result.Distance/result.Bound*latentRoundings)
		assert.LessOrEqual(t, result.Distance, result.Bound)
	})
}

func TestLatentAttentionMatchesTheReferenceInEveryState(t *testing.T) {
	for _, c := range lastIfShort([]latentCase{
		{"8.5.0", plugin.BFloat16, deepSeek(1)},
		{"9.1.0", plugin.Float16, deepSeek(16)},
		{"8.5.0", plugin.BFloat16, deepSeek(128)},
		{"9.1.0", plugin.BFloat16, glm(5)},
		{"8.5.0", plugin.Float16, glm(20)},
		{"8.5.0", plugin.BFloat16, indexed(deepSeek(8), 64, 100)},
		{"9.1.0", plugin.Float16, indexed(deepSeek(1), 64, 1)},
		{"9.1.0", plugin.BFloat16, indexed(glm(64), 32, 48)},
		{"8.5.0", plugin.BFloat16, indexed(glm(3), 5, 7)},
	}...) {
		c.run(t, 9, func(_ *testing.T, l *latentLayers) { l.everyState() })
	}
}

func TestLatentGraphsFollowTheLengths(t *testing.T) {
	for _, release := range lastIfShort("9.1.0", "8.5.0") {
		for _, spec := range []attention.LatentSpec{deepSeek(3), indexed(glm(2), 32, 16)} {
			latentCase{release, plugin.BFloat16, spec}.run(t, 9, func(t *testing.T, l *latentLayers) {
				l.replay()
				assert.Positive(t, simtest.Counter("replays"))
				assert.Zero(t, simtest.Counter("cold_captures"))
				assert.Equal(t, spec.TopK == 0, simtest.Counter("aclmdlRICaptureTaskUpdateBegin") > 0, "sparse lengths are on the device")
			})
		}
	}
}

func TestLatentAttentionAdaptsToTheRelease(t *testing.T) {
	// A prompt of 256 tokens is 16 sequences in 8.5. Half read one block and half two, and
	// a call may read the 5 of the cache: 2 of the pool, and 3 spare.
	for release, want := range map[string]struct {
		calls, indexHeads int
		countsShared      bool
	}{"8.5.0": {6, 64, true}, "9.1.0": {1, 32, false}} {
		latentCase{release, plugin.BFloat16, deepSeek(2)}.run(t, 2, func(t *testing.T, l *latentLayers) {
			l.step(attention.PrefillNoCache, request{0, 256, []int32{1, 0}})
			assert.EqualValues(t, want.calls, simtest.Counter("aclnnFusedInferAttentionScoreV3"))
			assert.Equal(t, want.countsShared, l.backend.Layout().CountsSharedBlocks)
			assert.EqualValues(t, 576*2*blockSize, l.backend.Layout().PageBytes)
		})
		latentCase{release, plugin.BFloat16, indexed(glm(2), 32, 8)}.run(t, 2, func(t *testing.T, l *latentLayers) {
			assert.Equal(t, want.indexHeads, l.backend.(*latentBackend).sparse.indexHeads)
			assert.False(t, l.backend.Layout().CountsSharedBlocks)
			assert.EqualValues(t, (576+128)*2*blockSize, l.backend.Layout().PageBytes)
		})
	}
}

// With 128 heads a tile has 512 tokens, and its border falls within the last request.
func TestLatentStepsOfSeveralTiles(t *testing.T) {
	for _, c := range lastIfShort([]latentCase{
		{"8.5.0", plugin.BFloat16, deepSeek(128)},
		{"9.1.0", plugin.BFloat16, deepSeek(128)},
		{"8.5.0", plugin.BFloat16, indexed(deepSeek(128), 32, 16)},
	}...) {
		c.spec.KeySize, c.spec.ValueSize = 16, 16
		c.run(t, 9, func(t *testing.T, l *latentLayers) {
			var requests []request
			for block := range int32(7) {
				requests = append(requests, request{0, 75, []int32{block}})
			}
			l.step(attention.PrefillNoCache, requests...)
			b := l.backend.(*latentBackend)
			assert.Greater(t, len(b.step.tiles), 1)
			assert.Equal(t, 512*128*512, b.from.Len())
		})
	}
}

// The reference's choice is compared too, as one wrong position in 2,048 barely moves the result.
func TestLatentAttentionPastTheMaskAndThePublishedTopK(t *testing.T) {
	const length = 2100
	for _, c := range lastIfShort([]latentCase{
		{"8.5.0", plugin.BFloat16, deepSeek(1)},
		{"9.1.0", plugin.BFloat16, deepSeek(1)},
		{"8.5.0", plugin.BFloat16, indexed(glm(1), 2, 2048)},
	}...) {
		c.run(t, 17, func(t *testing.T, l *latentLayers) {
			var blocks []int32
			for _, id := range l.rng.Perm(17) {
				blocks = append(blocks, int32(id))
			}
			l.step(attention.PrefillNoCache, request{0, length, blocks})
			last := []request{{length, 1, blocks}}
			step, o := l.describe(attention.DecodeOnly, 0, last...), l.newOperands(1)
			l.run(step, last, o, func(_ *attention.CommonMetadata, _ attention.Metadata, eager func()) { eager() })
			if c.spec.TopK == 0 {
				return
			}
			var chosen mirror[int32]
			require.NoError(t, chosen.reserve(l.dev, plugin.Int32, 2048))
			chosen.device = l.backend.(*latentBackend).sparse.chosen
			chosen.fetch(2048)
			require.NoError(t, l.dev.Sync())
			var got []int
			for _, position := range slices.Sorted(slices.Values(chosen.host)) {
				got = append(got, int(position))
			}
			assert.Equal(t, l.layers[0].reference.Select(l.read(o.in[4]), l.read(o.in[5]), l.read(o.in[6]), step)[0], got)
		})
	}
}

func TestLatentPaddingWritesOnlyToTheSpareBlock(t *testing.T) {
	latentCase{"8.5.0", plugin.BFloat16, indexed(deepSeek(1), 64, 4)}.run(t, 2, func(t *testing.T, l *latentLayers) {
		c := l.layers[0].cache.(latentCache)
		slots := func(from, to int) []float32 {
			return slices.Concat(l.read(c.latents.Slice(from, to)), l.read(c.rotated.Slice(from, to)), l.read(c.indexKeys.Slice(from, to)))
		}
		l.step(attention.PrefillNoCache, request{0, 9, []int32{0}})
		pool, spare := slots(0, 2*blockSize), slots(2*blockSize, 3*blockSize)
		l.run(l.describe(attention.DecodeOnly, 4), nil, l.newOperands(4), func(_ *attention.CommonMetadata, _ attention.Metadata, eager func()) { eager() })
		assert.Equal(t, pool, slots(0, 2*blockSize))
		assert.NotEqual(t, spare, slots(2*blockSize, 3*blockSize))
	})
}

func TestConfigureRefusesLatentShapesThatTheOperatorsLack(t *testing.T) {
	useSim(t)
	for want, change := range map[string]func(*attention.LatentSpec){
		"":                      func(*attention.LatentSpec) {},
		"a rank of 256":         func(s *attention.LatentSpec) { s.Rank = 256 },
		"a RoPE size of 32":     func(s *attention.LatentSpec) { s.RoPESize = 32 },
		"129 heads on a device": func(s *attention.LatentSpec) { s.Heads = 129 },
		"indexer has 65 heads":  func(s *attention.LatentSpec) { s.IndexHeads = 65 },
		"64 heads of size 64":   func(s *attention.LatentSpec) { s.IndexSize = 64 },
		"indexer chooses 2049":  func(s *attention.LatentSpec) { s.TopK = 2049 },
	} {
		spec := indexed(deepSeek(128), 64, 2048)
		spec.Rank, spec.RoPESize, spec.IndexSize = 512, 64, 128
		change(&spec)
		_, err := simPlatform(t).Configure(&plugin.Config{}, worker.ModelShape{Latent: []attention.LatentSpec{spec}})
		if want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, want)
		}
	}
}

// Tiles of four tokens cut a uniform step's requests, and their padding, at every place.
func TestAGraphOfLatentAttentionMayHaveSeveralTiles(t *testing.T) {
	for _, spec := range []attention.LatentSpec{deepSeek(2), indexed(glm(2), 32, 16)} {
		latentCase{"8.5.0", plugin.BFloat16, spec}.run(t, 9, func(t *testing.T, l *latentLayers) {
			b, tokens := l.backend.(*latentBackend), 2*blockSize
			b.tileTokens = 4
			require.NoError(t, b.reserveTiles(plugin.Config{MaxNumSeqs: trialSeqs, MaxNumBatchedTokens: tokens}))
			if s := b.sparse; s != nil {
				require.NoError(t, s.lengths.reserve(l.dev, plugin.Int32, 2*s.stride*tokens/b.tileTokens))
			}
			l.replay()
		})
	}
}

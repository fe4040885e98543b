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
)

func TestWindowsSinksAndWideHeadsMatchTheReferenceInEachRelease(t *testing.T) {
	type testCase struct {
		name   string
		spec   attention.Spec
		decode string
		// batchedIn lists the releases that need layout BSH.
		batchedIn []string
	}
	releases := []string{"9.1.0", "8.5.0"}
	for _, c := range lastIfShort([]testCase{
		{"window of 2", windowed(heads(2, 2, 64), 2), decodeFused, nil},
		{"window of a block", windowed(heads(4, 2, 128), 128), decodeFused, nil},
		{"window of 129", windowed(heads(2, 1, 192), 129), decodeFused, nil},
		{"paged window", windowed(heads(2, 1, 64), 130), decodePaged, nil},
		{"sinks", withSinks(heads(6, 2, 128)), decodeFused, nil},
		{"window and sinks", withSinks(windowed(heads(8, 1, 64), 128)), decodeFused, nil},
		{"grouped heads of 256", heads(4, 2, 256), decodeFused, releases[1:]},
		{"one head of 256", heads(1, 1, 256), decodeFused, releases},
		{"paged heads of 256", windowed(heads(2, 2, 256), 7), decodePaged, releases},
		{"window and heads of 256", windowed(heads(2, 1, 256), 127), decodeFused, releases[1:]},
	}...) {
		for _, release := range releases {
			t.Run(c.name+" in "+release, func(t *testing.T) {
				t.Setenv("BELAY_SIM_VERSION", release)
				b := newBench(t, plugin.BFloat16)
				l := newLayer(b.trial, c.spec, 9, c.decode)
				require.NoError(t, l.err)
				assert.Equal(t, slices.Contains(c.batchedIn, release), l.backend.batched)
				l.everyState()
				if c.decode == decodeFused {
					checkGraph(b.trial, c.spec)
				}
			})
		}
	}
}

func TestPreTokensFollowsWhatTheDeviceDoes(t *testing.T) {
	const window = 5
	for _, spec := range []attention.Spec{withSinks(heads(2, 1, 64)), heads(1, 1, 256)} {
		for extra, want := range map[string]int{"1": window - 1, "0": window} {
			t.Run(fmt.Sprint(spec.HeadSize, " ", extra), func(t *testing.T) {
				t.Setenv("BELAY_SIM_BAND_EXTRA", extra)
				l := newLayer(newBench(t, plugin.BFloat16).trial, windowed(spec, window), 2, decodeFused)
				require.NoError(t, l.err)
				assert.Equal(t, want, l.backend.preTokens)
				l.step(attention.PrefillNoCache, 0, request{0, 9, []int32{1}})
				l.step(attention.DecodeOnly, 0, request{9, 1, []int32{1}})
			})
		}
	}
}

func TestAttentionThatTheDeviceCannotDoIsRefusedAtStartUp(t *testing.T) {
	for _, c := range []struct {
		spec attention.Spec
		want string
	}{
		{windowed(heads(2, 1, 64), 9), "cannot keep to a sliding window: with preTokens 3, its queries see from 5 to 5 keys"},
		{withSinks(heads(2, 1, 192)), "does not take 2 heads and 1 KV heads of size 192 on a device"},
	} {
		t.Run(c.want, func(t *testing.T) {
			t.Setenv("BELAY_SIM_BAND_EXTRA", "2")
			_, err := newBackend(openSim(t, plugin.BFloat16), c.spec, plugin.Config{})
			require.ErrorIs(t, err, plugin.ErrRefused)
			assert.ErrorContains(t, err, c.want)
		})
	}
}

func TestAWindowOfOneTokenSeesOnlyThatToken(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16).trial, windowed(heads(2, 1, 64), 1), 2, decodeFused)
	l.step(attention.PrefillNoCache, 0, request{0, 128, []int32{1, 0}})
	l.step(attention.DecodeOnly, 0, request{128, 1, []int32{1, 0}})
}

func TestAWindowsOperatorsGetTheSameWorkAtAnyContext(t *testing.T) {
	const window, numBlocks = 256, 41
	l := newLayer(newBench(t, plugin.BFloat16).trial, windowed(heads(1, 1, 256), window), numBlocks, decodeFused)
	require.NoError(t, l.err)
	var blocks []int32
	for _, id := range l.rng.Perm(numBlocks) {
		blocks = append(blocks, int32(id))
	}
	var uploads []int64
	for _, context := range []int{2 * window, 20 * window} {
		l.step(attention.ChunkedPrefill, 0, request{context - window, window, blocks})
		before := simtest.Counter("h2d_bytes")
		l.step(attention.DecodeOnly, 0, request{context, 1, blocks})
		uploads = append(uploads, simtest.Counter("h2d_bytes")-before)
		assert.Equal(t, []int64{window + 1}, l.backend.step.kvLens)
		assert.Equal(t, 3, l.backend.step.table.Cols)
	}
	assert.Equal(t, uploads[0], uploads[1])
}

func TestLayoutBSHTakesOneCallForEachRunOfEqualRequests(t *testing.T) {
	l := newLayer(newBench(t, plugin.BFloat16).trial, windowed(heads(1, 1, 256), 3), 6, decodeFused)
	var requests []request
	for i, tokens := range []int{1, 1, 4, 4, 5, 1} {
		requests = append(requests, request{i, tokens, []int32{int32(i)}})
	}
	before := simtest.Counter("aclnnFusedInferAttentionScoreV3")
	l.step(attention.ChunkedPrefill, 0, requests...)
	assert.EqualValues(t, 4, simtest.Counter("aclnnFusedInferAttentionScoreV3")-before)
}

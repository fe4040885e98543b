package model

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin/device"
)

func TestCutTakesRowsAndColumnsAndPadsWithZeros(t *testing.T) {
	matrix := []byte("aAbBcC" + "dDeEfF" + "gGhHiI")
	assert.Equal(t, "dDeEfF", string(cut(matrix, 2, span{1, 1, 3}, whole(3))))
	assert.Equal(t, "bBcCeEfFhHiI", string(cut(matrix, 2, whole(3), span{1, 2, 3})))
	assert.Equal(t, "gGhHiI\x00\x00\x00\x00\x00\x00", string(cut(matrix, 2, span{2, 2, 3}, whole(3))))
}

func TestSharesCoverUnevenSizesAndRepeatKVHeads(t *testing.T) {
	s := Spec{Config: Config{Heads: 8, KVHeads: 2, HeadSize: 10, MLPSize: 7, VocabSize: 10}}
	for rank, want := range []shares{
		{span{0, 20, 80}, span{0, 10, 20}, span{0, 1, 7}, span{0, 3, 10}},
		{span{20, 20, 80}, span{0, 10, 20}, span{1, 2, 7}, span{3, 3, 10}},
		{span{40, 20, 80}, span{10, 10, 20}, span{3, 2, 7}, span{6, 3, 10}},
		{span{60, 20, 80}, span{10, 10, 20}, span{5, 2, 7}, span{9, 3, 10}},
	} {
		assert.Equal(t, want, s.sharesAt(device.Place{Rank: rank, Size: 4}))
	}
	_, err := s.PerRank(8)
	assert.ErrorContains(t, err, "would leave a device with no share")
}

// placedDevice is a rank that only loads.
type placedDevice struct {
	*naiveDevice
	device.Rank
	place device.Place
}

func (d placedDevice) Place() device.Place { return d.place }

func TestOnlyTheFirstRankAddsTheBiasOfASum(t *testing.T) {
	s := open(t, fixture.Load(t, "llama-odd"))
	for rank := range 3 {
		dev := placedDevice{naiveDevice: &naiveDevice{t: t}, place: device.Place{Rank: rank, Size: 3}}
		m, err := s.Load(dev, testLimits)
		require.NoError(t, err)
		alone, shared := s.model.(*decoder).layers[0], m.(*decoder).layers[0]
		want := alone.down.(*naiveLinear).bias
		if rank > 0 {
			want = make([]float32, len(want))
		}
		assert.Equal(t, want, shared.down.(summed).Linear.(*naiveLinear).bias)
		assert.Equal(t, alone.qkv.(*naiveLinear).bias[36*rank:][:36], shared.qkv.(*naiveLinear).bias[:36])
	}
}

package models

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
)

// loadRank returns a device that holds one rank's share of a checkpoint.
func loadRank(t *testing.T, dir string, layout program.Layout) *naiveDevice {
	spec, err := Inspect(dir, "", layout)
	require.NoError(t, err)
	dev := &naiveDevice{t: t}
	_, err = spec.Load(dev, layout.Place.Rank, idle(spec), testLimits)
	require.NoError(t, err)
	return dev
}

func TestOnlyTheFirstRankAddsTheBiasOfASum(t *testing.T) {
	const qkv, down = 2, 5 // They follow the embedding and the head.
	dir := fixture.Load(t, "llama-odd").Dir
	alone := loadRank(t, dir, program.Layout{}).linears
	for rank := range 3 {
		shared := loadRank(t, dir, program.Layout{Place: device.Place{Rank: rank, Size: 3}}).linears
		want := alone[down].bias
		if rank > 0 {
			want = make([]float32, len(want))
		}
		assert.Equal(t, want, shared[down].bias)
		assert.Equal(t, alone[qkv].bias[36*rank:][:36], shared[qkv].bias[:36])
	}
}

func TestRanksThatCannotShareAModelAreRefused(t *testing.T) {
	dir := fixture.Load(t, "llama").Dir
	for _, c := range []struct {
		ranks           int
		overrides, want string
	}{
		{3, "", "--tensor-parallel-size is 3, but it does not divide the model's 4 attention heads; use one of [1 2 4]"},
		{3, `{"num_attention_heads":6}`, "neither a divisor nor a multiple of the model's 2 KV heads; use one of [1 2 6]"},
		{4, `{"intermediate_size":3}`, "an MLP of 3 would leave a device with no share"},
		{4, `{"vocab_size":9}`, "a vocabulary of 9 would leave a device with no share"},
	} {
		_, err := Inspect(dir, c.overrides, program.Layout{Place: device.Place{Size: c.ranks}})
		assert.ErrorContains(t, err, c.want)
	}
}

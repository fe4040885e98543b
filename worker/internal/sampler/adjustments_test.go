package sampler

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func TestEachDraftPositionHasItsOwnAdjustment(t *testing.T) {
	c := NewControls(&plugin.Sampling{
		RepetitionPenalty: 2, FrequencyPenalty: 0.5, PresencePenalty: 4, LogitBias: map[int32]float32{1: 3},
		MinTokens: 2, StopTokens: []int32{9}, AllowedTokens: []int32{0, 1, 2},
	}, 1, 32)
	tokens := []int32{1, 2}
	var a Adjustments
	drafted, first := a.Want(c, tokens, []int32{2, 5, 2}, []uint32{0b1110}), a.Want(c, tokens, nil, nil)
	assert.Equal(t, &device.Adjustment{Allowed: []uint32{0b110}, Edits: []device.Edit{
		{Token: 1, Bias: 3, Repetition: 2}, {Token: 2, Repetition: 2, Penalty: 5.5}, {Token: 5, Repetition: 2, Penalty: 4.5},
	}}, drafted.Adjustment)
	assert.Equal(t, &device.Adjustment{Allowed: []uint32{0b111}, Edits: []device.Edit{
		{Token: 1, Bias: 3, Repetition: 2}, {Token: 9, Bias: float32(math.Inf(-1)), Repetition: 1}, {Token: 2, Repetition: 2, Penalty: 4.5},
	}}, first.Adjustment)

	assert.Zero(t, testing.AllocsPerRun(3, func() {
		a.Reset()
		a.Want(c, tokens, tokens, first.Adjustment.Allowed)
	}))
}

package host_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/scripted"
)

func TestAPriorityCountsOnlyUnderItsPolicy(t *testing.T) {
	t.Parallel()
	for policy, overtakes := range map[string]bool{"fcfs": false, "priority": true} {
		cfg := scriptedConfig(t, scripted.Script{})
		cfg.MaxNumSeqs, cfg.SchedulingPolicy = 1, policy
		urgent := seeded(2, 2)
		urgent.Params.Priority = -1
		outputs, err := start(t, cfg).Generate(t.Context(), seeded(1, 2), urgent)
		require.NoError(t, err)
		assert.Equal(t, overtakes, outputs[1].Timing.Scheduled.Before(outputs[0].Timing.Scheduled), policy)
	}
}

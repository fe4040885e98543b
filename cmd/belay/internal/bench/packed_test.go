package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

func TestAPackedCheckpointCostsWhatItsOriginalDoesAtTheSameBits(t *testing.T) {
	cost := func(m fixture.Model) Cost {
		c, err := CostOf(plugin.Config{ModelDir: m.Dir, DType: plugin.Float16}, plugin.Model{WeightBits: 4})
		require.NoError(t, err)
		return c
	}
	for name, base := range map[string]string{"awq": "llama", "compressed-tensors": "qwen2-moe"} {
		assert.Equal(t, cost(fixture.Load(t, base)), cost(fixture.WeightOnly(t, name)), name)
	}
}

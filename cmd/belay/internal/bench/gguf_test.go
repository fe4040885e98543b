package bench

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

func TestAGGUFFileCostsWhatItsOriginalDoesAtItsOwnWidth(t *testing.T) {
	m := fixture.Load(t, "mixtral")
	m.SetConfig(t, map[string]any{"num_experts_per_tok": 2, "num_local_experts": 8}) // The fixture leaves them to its class.
	cost := func(dir, file string) Cost {
		c, err := CostOf(plugin.Config{ModelDir: dir, WeightsFile: file, DType: plugin.BFloat16}, plugin.Model{})
		require.NoError(t, err)
		return c
	}
	want := cost(m.Dir, "")
	assert.Equal(t, want, cost(filepath.Split(m.GGUF(t, "BF16"))))
	want.StepBytes /= 2
	assert.Equal(t, want, cost(filepath.Split(m.GGUF(t, "Q8_0"))))
}

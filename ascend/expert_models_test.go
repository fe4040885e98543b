//go:build linux && cgo

package ascend

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

// The experts are widened until they outweigh the rest, which counts against the bound too.
func TestEachRankHoldsOnlyItsOwnExperts(t *testing.T) {
	// The fixture has 8 experts in one layer, and a hidden size of 32, in bfloat16.
	const size, matrixBytes, expertBytes = 8000, 8000 * 32 * 2, 8 * 3 * 8000 * 32 * 2
	m := fixture.Load(t, "qwen3-moe")
	m.SetConfig(t, map[string]any{"moe_intermediate_size": size})
	m.EditTensors(t, func(tensors map[string]fixture.Tensor) {
		for name, tensor := range maps.Clone(tensors) {
			if strings.Contains(name, ".experts.") {
				tensor.Shape[slices.Index(tensor.Shape, 64)], tensor.Data = size, make([]byte, matrixBytes)
				tensors[name] = tensor
			}
		}
	})
	for _, ranks := range []int{2, 4} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			held := weightMemory(t, plugin.Config{ModelDir: m.Dir, TensorParallelSize: ranks, ExpertParallel: true})
			require.Len(t, held, ranks)
			for rank, bytes := range held {
				t.Logf("rank %d holds %.1f%% of the experts' bytes", rank, 100*bytes/expertBytes)
				assert.GreaterOrEqual(t, bytes/expertBytes, 1/float64(ranks))
				assert.LessOrEqual(t, bytes/expertBytes, 1/float64(ranks)+0.1)
			}
		})
	}
}

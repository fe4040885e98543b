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
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
)

// The fallback would show as further waits, as copies to the host, and in the log.
func TestADecodeStepOfExpertsIsOneReplayAndOneWait(t *testing.T) {
	const steps = 5
	for _, name := range lastIfShort("qwen3-moe", "qwen2-moe", "mixtral", "minimax-m2", "granite-moe", "glm4-moe") {
		for _, c := range []struct {
			ranks int
			whole bool
		}{{1, false}, {1, true}, {2, false}, {2, true}} {
			t.Run(fmt.Sprintf("%s/%d/expert parallelism %v", name, c.ranks, c.whole), func(t *testing.T) {
				useSim(t)
				log := captureLog(t)
				w := newWorkload(t, plugin.Config{
					ModelDir: fixture.Load(t, name).Dir, MaxNumSeqs: 2, NumBlocks: 4, MaxModelLen: 128,
					TensorParallelSize: c.ranks, ExpertParallel: c.whole,
				}, sequence{prompt: prompt(1, 9), length: 1 + steps})
				assert.Positive(t, simtest.Counter("aclnnGroupedMatmulV5"))
				assert.Equal(t, c.whole && c.ranks > 1, simtest.Counter("aclnnInplaceZero") > 0, "only whole experts leave choices to other ranks")
				w.advance()

				ranks := int64(c.ranks)
				perStep := map[string]int64{
					"replays": ranks, "syncs": ranks, "mallocs": 0, "d2h_bytes": 8, // Those bytes are the token.
					"aclnnMoeGatingTopKSoftmaxV2": 0, "aclnnMoeGatingTopK": 0, "aclnnMoeInitRoutingV3": 0,
					"aclnnGroupedMatmulV5": 0, "aclnnMoeTokenUnpermute": 0, "HcclAllReduce": 0,
				}
				want := map[string]int64{}
				for counter, n := range perStep {
					want[counter] = simtest.Counter(counter) + n*steps
				}
				assert.Len(t, w.finish()[0], 1+steps)
				for counter, n := range want {
					assert.Equal(t, n, simtest.Counter(counter), counter)
				}
				assertAllReplayed(t, w)
				assert.Zero(t, simtest.Counter("cold_captures"))
				assert.NotContains(t, log.String(), "WARN")
			})
		}
	}
}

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

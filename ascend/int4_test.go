//go:build linux && cgo

package ascend

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

// wideW4A8 returns a checkpoint that is nearly all 4-bit experts, and their bytes.
func wideW4A8(t *testing.T) (dir string, bytes float64) {
	const layers, experts, hidden, size = 2, 8, 64, 4096
	m := fixture.ModelSlimExperts(t, "qwen3-moe-w4a8")
	m.SetConfig(t, map[string]any{"num_hidden_layers": layers, "moe_intermediate_size": size})
	m.EditTensors(t, func(tensors map[string]fixture.Tensor) {
		for name := range tensors {
			rows, cols := uint64(size), uint64(hidden)
			if strings.Contains(name, "down_proj") {
				rows, cols = cols, rows
			}
			switch {
			case strings.HasPrefix(name, "model.layers.2."):
				delete(tensors, name)
			case !strings.Contains(name, ".experts."):
			case strings.HasSuffix(name, ".weight"):
				tensors[name] = fixture.Tensor{DType: "I8", Shape: []uint64{rows / 2, cols}, Data: make([]byte, rows/2*cols)}
			default:
				tensors[name] = fixture.Tensor{DType: "F32", Shape: []uint64{rows, 1}, Data: make([]byte, 4*rows)}
			}
		}
	})
	return m.Dir, layers * experts * 3 * hidden * size / 2
}

func TestW4A8ExpertsStayAtFourBitsOnEveryRank(t *testing.T) {
	dir, packed := wideW4A8(t)
	for _, whole := range []bool{false, true} {
		t.Run(fmt.Sprint("expert_parallel=", whole), func(t *testing.T) {
			for _, bytes := range weightMemory(t, plugin.Config{ModelDir: dir, TensorParallelSize: 4, ExpertParallel: whole}) {
				// Rows this short have a quarter as much again in scales and biases.
				assert.InEpsilon(t, 1.25*packed/4, bytes, 0.1)
			}
		})
	}
}

func TestMemoryPlanningCountsW4A8ExpertsAtFourBits(t *testing.T) {
	useSim(t)
	dir, _ := wideW4A8(t)
	w, err := New("test").NewWorker(plugin.Config{ModelDir: dir, MaxModelLen: 8, MemoryUtilization: 1e-5})
	require.NoError(t, err)
	defer closeCleanly(t, w.Close)
	_, err = w.LoadModel()
	// The experts take 6 MiB, and the other weights 0.16 MiB.
	assert.ErrorContains(t, err, "weights 6.2 MiB, so a shortfall")
}

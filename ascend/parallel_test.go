//go:build linux && cgo

package ascend

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// wideLlama returns a checkpoint of zeros in which the weights outweigh the
// buffers, and the size of its file.
func wideLlama(t *testing.T) (dir string, bytes float64) {
	m := fixture.Load(t, "llama")
	m.SetConfig(t, map[string]any{
		"vocab_size": 2001, "hidden_size": 256, "intermediate_size": 1022, "num_attention_heads": 8, "num_key_value_heads": 4,
	})
	widened := map[uint64]uint64{512: 2001, 64: 256, 256: 512, 128: 1022}
	m.EditTensors(t, func(tensors map[string]fixture.Tensor) {
		for name, tensor := range maps.Clone(tensors) {
			size := uint64(2)
			for i, n := range tensor.Shape {
				if tensor.Shape[i] = widened[n]; i == 0 && (strings.Contains(name, "k_proj") || strings.Contains(name, "v_proj")) {
					tensor.Shape[i] = 256
				}
				size *= tensor.Shape[i]
			}
			tensor.Data = make([]byte, size)
			tensors[name] = tensor
		}
	})
	info, err := os.Stat(m.Path("model.safetensors"))
	require.NoError(t, err)
	return m.Dir, float64(info.Size())
}

// weightMemory loads a model, and returns what each device holds besides the causal mask.
func weightMemory(t *testing.T, cfg plugin.Config) (bytes []float64) {
	useSim(t)
	cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens, cfg.MaxModelLen, cfg.ChunkedPrefill = 1, 1, 8, true
	w, err := New("test").NewWorker(cfg)
	require.NoError(t, err)
	defer closeCleanly(t, w.Close)
	_, err = w.LoadModel()
	require.NoError(t, err)
	const mask = 3 * hugePage
	for rank := range max(cfg.TensorParallelSize, 1) {
		bytes = append(bytes, float64(simtest.Counter(fmt.Sprint("memory:", rank))-mask))
	}
	return bytes
}

func TestEachRankHoldsOnlyItsShareOfTheWeights(t *testing.T) {
	dir, whole := wideLlama(t)
	for _, ranks := range lastIfShort(4, 2) {
		for rank, bytes := range weightMemory(t, plugin.Config{ModelDir: dir, TensorParallelSize: ranks}) {
			t.Logf("rank %d of %d holds %.1f%% of the checkpoint's bytes", rank, ranks, 100*bytes/whole)
			assert.InEpsilon(t, whole/float64(ranks), bytes, 0.1)
		}
	}
}

func TestRanksReplayGraphsToEagersTokens(t *testing.T) {
	for _, ranks := range lastIfShort(4, 2) {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			cfg := llama(t, 5, 12)
			cfg.TensorParallelSize = ranks
			w := againstEager(t, cfg, func(w *workload) {
				for i := range 5 {
					w.add(sequence{
						prompt: prompt(i, 2+31*i), joins: 2 * i, length: 14 - i,
						sampling: plugin.Sampling{Temperature: float32(i % 2), Seed: uint64(i)},
					})
				}
			})
			assert.Equal(t, w.states["DecodeOnly"], w.counters["graph_replays"])
			assert.Equal(t, 5, slices.Max(w.decodeSizes))
		})
	}
}

func TestAParallelStepWaitsOnceOnEachDeviceAndAllocatesNothing(t *testing.T) {
	const ranks, steps, layers = 4, 5, 2
	for _, eager := range []bool{false, true} {
		t.Run(fmt.Sprint("eager=", eager), func(t *testing.T) {
			cfg := llama(t, 2, 4)
			cfg.TensorParallelSize, cfg.EnforceEager = ranks, eager
			w := newWorkload(t, cfg, sequence{prompt: prompt(1, 9), length: 1 + steps})
			deviceMallocs := simtest.Counter("aclrtMalloc")
			w.advance()
			perStep := map[string]int64{"syncs": 1, "mallocs": 0, "replays": 1, "HcclAllReduce": 0, "HcclAllGather": 0}
			if eager {
				perStep["replays"], perStep["HcclAllReduce"], perStep["HcclAllGather"] = 0, 1+2*layers, 1
			}
			// Only the first rank picks a token.
			want := map[string]int64{"d2h_bytes": simtest.Counter("d2h_bytes") + 6*steps}
			for name, n := range perStep {
				want[name] = simtest.Counter(name) + n*ranks*steps
			}
			w.finish()
			for name, n := range want {
				assert.Equal(t, n, simtest.Counter(name), name)
			}
			assert.Equal(t, deviceMallocs, simtest.Counter("aclrtMalloc"))
		})
	}
}

func TestASizeThatCannotWorkIsRefusedBeforeAnythingIsLoaded(t *testing.T) {
	for _, c := range []struct {
		model, visible string
		ranks          int
		want           string
	}{
		{"llama", "0,1,2", 3, "--tensor-parallel-size is 3, but it does not divide the model's 4 attention heads; use one of [1 2 4]"},
		{"qwen2", "0,1,2", 3, "neither a divisor nor a multiple of the model's 2 KV heads; use one of [1 2 6]"},
		{"llama", "1,6", 4, "--tensor-parallel-size is 4, but the ascend platform has only 2 visible"},
	} {
		useSim(t)
		t.Setenv("ASCEND_RT_VISIBLE_DEVICES", c.visible)
		_, err := New("test").Configure(plugin.Config{ModelDir: fixture.Load(t, c.model).Dir, TensorParallelSize: c.ranks})
		assert.ErrorIs(t, err, plugin.ErrRefused)
		assert.ErrorContains(t, err, c.want)
		assert.Zero(t, simtest.Counter("mallocs"))
	}
}

func TestOnlySeveralDevicesNeedHCCL(t *testing.T) {
	cfg := llama(t, 1, 2)
	t.Setenv("ASCEND_HOME_PATH", install(t, simtest.Build(t),
		[]string{"libacl_rt.so", "libnnopbase.so", "libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"}))
	cfg.TensorParallelSize = 2
	_, err := New("test").NewWorker(cfg)
	assert.ErrorContains(t, err, "has no libhccl.so, which tensor parallelism needs")
	assert.Zero(t, simtest.Counter("leaks"))

	cfg.TensorParallelSize = 1
	assert.Len(t, newWorkload(t, cfg, sequence{prompt: prompt(1, 3), length: 2}).finish()[0], 2)
}

// The stand-in's collectives wait for half an hour, as a card's do, so a rank that
// was left in one would hang the test.
func TestAFaultOnOneRankEndsEveryRanksWait(t *testing.T) {
	var faults []string
	for i := range 8 {
		// These reach from joining, through the warm-up and the prefill, into the replays.
		if !testing.Short() || i%3 == 1 {
			faults = append(faults, fmt.Sprint("launch:", 2+i*80), fmt.Sprint("sync:", 2+i*13))
		}
	}
	for _, fault := range faults {
		t.Run(fault, func(t *testing.T) {
			if !inOwnProcess(t) {
				return
			}
			cfg := llama(t, 1, 2)
			cfg.TensorParallelSize, cfg.ChunkedPrefill = 4, true
			t.Setenv("BELAY_SIM_FAULT", fault)
			w, err := New("test").NewWorker(cfg)
			if err == nil {
				err = decodeUntilFailure(w)
				_ = w.Close() // A device that has faulted says so again.
			}
			assert.Regexp(t, `^rank \d: .*injected`, err)
			assert.NotErrorIs(t, err, plugin.ErrRefused)
			if simtest.Counter("aclmdlRICaptureBegin") > 0 {
				assert.Zero(t, simtest.Counter("aclrtFree"), "a replay may still be running")
			} else {
				assert.EqualValues(t, 1, simtest.Counter("aclFinalize"))
				assert.Zero(t, simtest.Counter("leaks"))
			}
		})
	}
}

func TestNothingIsFreedUnderAnAbortedReplay(t *testing.T) {
	if !inOwnProcess(t) {
		return
	}
	p := simPlatform(t)
	d, err := p.Open(plugin.Config{DType: plugin.BFloat16})
	require.NoError(t, err)
	work := &trial{dev: d}
	out, x := work.empty(1, 64), work.empty(1, 128)
	enqueueAsGraph(work.dev, func() { d.SwiGLU(out, x) })
	d.Abort()
	require.ErrorIs(t, d.Sync(), cann.ErrAborted)

	assert.NoError(t, d.Close())
	for _, call := range []string{"aclrtFree", "aclmdlRIDestroy", "aclrtDestroyStream", "aclrtResetDevice", "aclFinalize"} {
		assert.Zero(t, simtest.Counter(call), call)
	}
	_, err = p.Open(plugin.Config{DType: plugin.BFloat16})
	assert.ErrorContains(t, err, "start the plugin again")
}

func TestTakenHCCLPortsNameTheVariablesThatMoveThem(t *testing.T) {
	t.Setenv("BELAY_SIM_PORTS_TAKEN", "1")
	cfg := llama(t, 1, 2)
	cfg.TensorParallelSize = 2
	for _, variable := range []string{"HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"} {
		_, err := New("test").NewWorker(cfg)
		assert.ErrorContains(t, err, variable)
		t.Setenv(variable, "auto")
	}
	assert.Len(t, newWorkload(t, cfg, sequence{prompt: prompt(1, 3), length: 2}).finish()[0], 2)
}

func TestAnAbortedRankEnqueuesNoCollective(t *testing.T) {
	useSim(t)
	d, err := newPlatform("test", []string{simtest.Build(t)}).Open(plugin.Config{DType: plugin.BFloat16})
	require.NoError(t, err)
	defer closeCleanly(t, d.Close)
	id, err := d.NewGroup()
	require.NoError(t, err)
	require.NoError(t, d.Join(id, device.Place{Size: 1}))
	x, err := d.NewTensor(2, 64)
	require.NoError(t, err)

	launches := simtest.Counter("launches")
	d.Abort()
	d.AllReduce(x.Slice(0, 1), x.Slice(1, 2))
	d.AllGather(x.Slice(0, 1), x.Slice(1, 2))
	assert.Equal(t, launches, simtest.Counter("launches"))
	assert.ErrorIs(t, d.Sync(), cann.ErrAborted)
}

// Only the first rank learns that a pick has failed, and the head is a collective.
func TestRanksScoreThePromptOfARequestWhosePickFails(t *testing.T) {
	cfg := llama(t, 2, 4)
	cfg.TensorParallelSize = 2
	w := startWorker(t, cfg)
	var step plugin.Step
	for i := range 2 {
		r := plugin.NewRequest{ID: plugin.RequestID(i), Work: plugin.Work{NumScheduled: 4}, Prompt: prompt(i, 4), Blocks: [][]int32{{int32(i)}}}
		r.Sampling.PromptLogprobs = true
		step.New = append(step.New, r)
	}
	require.NoError(t, w.Execute(&step))
	out, err := w.Sample([]plugin.Mask{{ID: 0, Words: make([]uint32, 512/32)}})
	require.NoError(t, err)
	for _, r := range out.Requests {
		assert.Equal(t, r.ID == 0, r.Failure != "")
		assert.Len(t, r.PromptLogprobs, 3*int(r.ID))
	}
}

func decodeUntilFailure(w plugin.Worker) error {
	_, err := w.LoadModel()
	if err == nil {
		_, err = w.AvailableMemory()
	}
	if err == nil {
		_, err = w.InitCache(plugin.CacheConfig{NumBlocks: 2, BlockSizes: []int{blockSize}, MaxNumSeqs: 1, MaxModelLen: 128, MaxNumBatchedTokens: 8})
	}
	if err == nil {
		err = w.WarmUp()
	}
	step := plugin.Step{New: []plugin.NewRequest{{Work: plugin.Work{NumScheduled: 3}, Prompt: prompt(1, 3), Blocks: [][]int32{{0}}}}}
	for computed := 3; err == nil; computed++ {
		if err = w.Execute(&step); err == nil {
			_, err = w.Sample(nil)
		}
		step = plugin.Step{Cached: []plugin.CachedRequest{{Work: plugin.Work{NumComputed: computed, NumScheduled: 1}, NumOutput: plugin.NotCarried}}}
	}
	return err
}

//go:build linux && cgo

package ascend

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// running is a worker that is ready for steps.
type running struct {
	plugin.Worker
	cfg    plugin.Config
	groups []plugin.CacheGroup
	// numBlocks is the size of each group's pool.
	numBlocks int
	limits    plugin.Limits
}

func useSim(t testing.TB) { t.Setenv("ASCEND_HOME_PATH", simtest.Build(t)) }

// lastIfShort returns the cases of a wide matrix, or under -short only the last.
func lastIfShort[T any](cases ...T) []T {
	if testing.Short() {
		return cases[len(cases)-1:]
	}
	return cases
}

func startWorker(t testing.TB, cfg plugin.Config) running {
	w := loadWorker(t, cfg)
	require.NoError(t, w.WarmUp())
	return w
}

// loadWorker stops short of the warm-up.
func loadWorker(t testing.TB, cfg plugin.Config) running {
	cfg.ChunkedPrefill, cfg.HostCapabilities = true, []plugin.Capability{plugin.CacheGroups}
	p := New("test")
	require.True(t, p.Describe().Devices[0].Simulated)
	setup, err := p.Configure(cfg)
	require.NoError(t, err)
	cfg = setup.Config
	w, err := p.NewWorker(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { closeCleanly(t, w.Close) })

	groups, err := w.LoadModel()
	require.NoError(t, err)
	launches := simtest.Counter("launches")
	available, err := w.AvailableMemory()
	require.NoError(t, err)
	assert.Equal(t, launches, simtest.Counter("launches"), "profiling computes nothing")
	numBlocks := int(available / groups[0].PageBytes / int64(groups[0].Layers))
	cache := plugin.CacheConfig{
		NumBlocks: numBlocks, BlockSizes: slices.Repeat([]int{cfg.BlockSize}, len(groups)),
		MaxNumSeqs: cfg.MaxNumSeqs, MaxModelLen: cfg.MaxModelLen, MaxNumBatchedTokens: cfg.MaxNumBatchedTokens,
	}
	if len(groups) > 1 {
		numBlocks, cache.NumBlocks, cache.GroupBlocks = cfg.NumBlocks, 0, slices.Repeat([]int{cfg.NumBlocks}, len(groups))
	}
	limits, err := w.InitCache(cache)
	require.NoError(t, err)
	return running{w, cfg, groups, numBlocks, limits}
}

func (w running) step(t testing.TB, step plugin.Step) []plugin.RequestOutput {
	require.NoError(t, w.Execute(&step))
	out, err := w.Sample(nil)
	require.NoError(t, err)
	return out.Requests
}

// score runs a prompt alone, in chunks, and returns its logprobs.
func (w running) score(t *testing.T, prompt []int32) (logprobs []float32) {
	var blocks []int32
	for i := range ceilDiv(len(prompt), blockSize) {
		blocks = append(blocks, int32(w.numBlocks-1-i))
	}
	for done := 0; done < len(prompt); done += w.cfg.MaxNumBatchedTokens {
		work := plugin.Work{NumComputed: done, NumScheduled: min(w.cfg.MaxNumBatchedTokens, len(prompt)-done)}
		step := plugin.Step{Cached: []plugin.CachedRequest{{ID: 1, Work: work, NumOutput: plugin.NotCarried}}}
		if done == 0 {
			step = plugin.Step{Finished: []plugin.RequestID{1}, New: []plugin.NewRequest{{
				ID: 1, Work: work, Prompt: prompt, Blocks: [][]int32{blocks}, Sampling: plugin.Sampling{PromptLogprobs: true},
			}}}
		}
		for _, l := range w.step(t, step)[0].PromptLogprobs {
			logprobs = append(logprobs, l.Logprob)
		}
	}
	return logprobs
}

// tolerance bounds the errors of logprobs.
type tolerance struct{ worst, mean float64 }

var bfloat16Tolerance = tolerance{0.25, 0.04}

func checkPrompts(t *testing.T, w running, prompts []fixture.Prompt, within tolerance) {
	worst, sum, count := 0.0, 0.0, 0.0
	for _, p := range prompts {
		got := w.score(t, p.Tokens)
		require.Len(t, got, len(p.Logprobs))
		for i, want := range p.Logprobs {
			difference := math.Abs(float64(got[i] - want))
			worst, sum, count = max(worst, difference), sum+difference, count+1
		}
	}
	t.Logf("logprobs differ by %.3f at worst and %.4f on average", worst, sum/count)
	assert.LessOrEqual(t, worst, within.worst)
	assert.LessOrEqual(t, sum/count, within.mean)
}

func TestModelsMatchTransformers(t *testing.T) {
	for _, c := range lastIfShort([]struct {
		name  string
		dtype plugin.DType
	}{
		{"qwen2", plugin.Float16},
		{"llama", plugin.BFloat16}, {"mistral", plugin.BFloat16}, {"qwen2", plugin.BFloat16}, {"qwen3", plugin.BFloat16},
	}...) {
		t.Run(c.name+" "+string(c.dtype), func(t *testing.T) {
			useSim(t)
			model := fixture.Load(t, c.name)
			w := startWorker(t, plugin.Config{ModelDir: model.Dir, DType: c.dtype, NumBlocks: 32, MaxNumSeqs: 4})
			checkPrompts(t, w, model.Prompts, bfloat16Tolerance)
		})
	}
}

// withManyHeads returns the Llama fixture with each query head copied 32 times. The
// output projection averages the copies, so the model computes what it did.
func withManyHeads(t *testing.T) fixture.Model {
	const copies, headSize, hidden = 32, 64, 64
	repeatEach := func(data []byte, size int) (out []byte) {
		for piece := range slices.Chunk(data, size) {
			out = append(out, bytes.Repeat(piece, copies)...)
		}
		return out
	}
	m := fixture.Load(t, "llama")
	m.SetConfig(t, map[string]any{"num_attention_heads": 4 * copies})
	m.EditTensors(t, func(tensors map[string]fixture.Tensor) {
		for name, tensor := range tensors {
			switch {
			case strings.Contains(name, "q_proj"):
				tensor.Shape[0] *= copies
				tensor.Data = repeatEach(tensor.Data, headSize*hidden*plugin.BFloat16.Size())
			case strings.Contains(name, "o_proj"):
				values := make([]float32, len(tensor.Data)/plugin.BFloat16.Size())
				device.Decode(values, plugin.BFloat16, tensor.Data)
				for i := range values {
					values[i] /= copies
				}
				tensor.Shape[1] *= copies
				tensor.Data = repeatEach(device.NewArray(plugin.BFloat16, 1, values).Data, headSize*plugin.BFloat16.Size())
			}
			tensors[name] = tensor
		}
	})
	return m
}

func TestAModelWith128HeadsMatchesTransformersInGraphs(t *testing.T) {
	useSim(t)
	model := withManyHeads(t)
	p := model.Prompts[1]
	w := newWorkload(t, plugin.Config{ModelDir: model.Dir, DType: plugin.Float16, NumBlocks: 4, MaxNumSeqs: 2, MaxModelLen: 256},
		sequence{prompt: p.Tokens, length: len(p.Greedy)}, sequence{prompt: prompt(1, 3), length: 4})
	mallocs := simtest.Counter("aclrtMalloc")
	assert.Equal(t, p.Greedy, w.finish()[0])
	assertAllReplayed(t, w)
	assert.Equal(t, mallocs, simtest.Counter("aclrtMalloc"))
}

func TestAStepWaitsOnceAndAllocatesNothing(t *testing.T) {
	for _, decode := range []string{decodeFused, decodePaged} {
		t.Run(decode, func(t *testing.T) {
			useSim(t)
			model := fixture.Load(t, "qwen3")
			w := startWorker(t, plugin.Config{
				ModelDir: model.Dir, DType: plugin.Float16, NumBlocks: 32,
				AdditionalConfig: `{"decode_attention":"` + decode + `"}`,
			})
			deviceMallocs, p := simtest.Counter("aclrtMalloc"), model.Prompts[1]
			got := slices.Clone(w.step(t, plugin.Step{New: []plugin.NewRequest{{
				ID: 1, Work: plugin.Work{NumScheduled: len(p.Tokens)}, Prompt: p.Tokens, Blocks: [][]int32{{5, 2}},
			}}})[0].Tokens)

			syncs, mallocs := simtest.Counter("syncs"), simtest.Counter("mallocs")
			for i := range len(p.Greedy) - 1 {
				got = append(got, w.step(t, plugin.Step{Cached: []plugin.CachedRequest{{
					ID: 1, Work: plugin.Work{NumComputed: len(p.Tokens) + i, NumScheduled: 1}, NumOutput: plugin.NotCarried,
				}}})[0].Tokens...)
			}
			assert.Equal(t, p.Greedy, got)
			assert.EqualValues(t, len(got)-1, simtest.Counter("syncs")-syncs)
			assert.Equal(t, mallocs, simtest.Counter("mallocs"))
			assert.Equal(t, deviceMallocs, simtest.Counter("aclrtMalloc"), "profiling sized the workspace")
			assert.Equal(t, decode == decodePaged, simtest.Counter("aclnnIncreFlashAttentionV4") > 0)
		})
	}
}

func TestANeighbourOnTheCardCostsNoBlocks(t *testing.T) {
	var blocks []int
	for _, occupied := range []string{"0", "90000000"} {
		t.Run(occupied, func(t *testing.T) {
			useSim(t)
			t.Setenv("BELAY_SIM_MEMORY", "300000000")
			t.Setenv("BELAY_SIM_OCCUPIED", occupied)
			w := startWorker(t, plugin.Config{ModelDir: fixture.Load(t, "llama").Dir, MemoryUtilization: 0.3, MaxNumSeqs: 4})
			blocks = append(blocks, w.numBlocks)
		})
	}
	require.Len(t, blocks, 2)
	assert.Equal(t, blocks[0], blocks[1])
}

func TestThePoolCanTakeAllOfTheCard(t *testing.T) {
	// Each size leaves another remainder after the last whole page.
	for _, mib := range lastIfShort(60, 61, 62, 63, 64, 65) {
		t.Run(fmt.Sprint(mib), func(t *testing.T) {
			t.Setenv("BELAY_SIM_MEMORY", fmt.Sprint(mib<<20))
			cfg := llama(t, 4, 0)
			cfg.MemoryUtilization = 1
			w := newWorkload(t, cfg, sequence{prompt: prompt(1, 3), length: 2, sampling: plugin.Sampling{Temperature: 1}})
			assert.Len(t, w.finish()[0], 2)
		})
	}
}

func TestOutOfMemoryListsWhereItWent(t *testing.T) {
	t.Setenv("BELAY_SIM_MEMORY", fmt.Sprint(64<<20))
	cfg := llama(t, 4, 0)
	cfg.MemoryUtilization = 0.1
	w, err := New("test").NewWorker(cfg)
	require.NoError(t, err)
	defer closeCleanly(t, w.Close)
	_, err = w.LoadModel()
	require.NoError(t, err)
	_, err = w.AvailableMemory()
	require.ErrorIs(t, err, plugin.ErrRefused)
	assert.Regexp(t, `budget 6.4 MiB \(0.1 of 64.0 MiB\), weights [\d.]+ .iB, activations [\d.]+ MiB, .*shortfall of [\d.]+ MiB`, err.Error())
}

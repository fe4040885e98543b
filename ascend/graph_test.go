//go:build linux && cgo

package ascend

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin"
)

func llama(t testing.TB, maxNumSeqs, numBlocks int) plugin.Config {
	useSim(t)
	return plugin.Config{ModelDir: fixture.Load(t, "llama").Dir, MaxNumSeqs: maxNumSeqs, NumBlocks: numBlocks, MaxModelLen: 140}
}

// againstEager plays a workload eagerly and then with graphs, checks that the
// tokens are the same, and returns the second.
func againstEager(t *testing.T, cfg plugin.Config, play func(w *workload)) *workload {
	var want [][]int32
	t.Run("eager", func(t *testing.T) {
		cfg := cfg
		cfg.EnforceEager = true
		w := newWorkload(t, cfg)
		play(w)
		want = w.finish()
		assert.Zero(t, simtest.Counter("aclmdlRICaptureBegin"))
		assert.Empty(t, w.counters)
	})
	w := newWorkload(t, cfg)
	play(w)
	assert.Equal(t, want, w.finish())
	assert.Zero(t, simtest.Counter("cold_captures"), "an eager step of its size precedes each capture")
	for _, s := range w.sequences {
		assert.Empty(t, s.failure)
	}
	return w
}

func assertAllReplayed(t *testing.T, w *workload) {
	assert.Positive(t, w.states["DecodeOnly"])
	assert.Equal(t, map[string]int{"graph_replays": w.states["DecodeOnly"], "graph_fallbacks": 0}, w.counters)
}

func TestGraphsGiveEagersTokensAtEveryBatchSize(t *testing.T) {
	for _, most := range lastIfShort(3, 20, 8) {
		t.Run(fmt.Sprint(most), func(t *testing.T) {
			// One joins every other step, and then they leave one by one. The
			// last joins in the very step that another has left.
			w := againstEager(t, llama(t, most, 32), func(w *workload) {
				for i := range most + 1 {
					w.add(sequence{
						prompt: prompt(i, 2+i%5), joins: 2 * i, length: 2*most + 1 - i,
						sampling: plugin.Sampling{Temperature: float32(i % 2), Seed: uint64(i)},
					})
				}
			})
			assertAllReplayed(t, w)
			for size := 1; size <= most; size++ {
				assert.Contains(t, w.decodeSizes, size)
			}
		})
	}
}

func TestGraphsDecodeToTheEndOfTheContextAndRefuseABlockMore(t *testing.T) {
	w := againstEager(t, llama(t, 4, 8), func(w *workload) {
		w.add(sequence{prompt: prompt(1, 124), length: 17}, sequence{prompt: prompt(2, 3), length: 20}, sequence{prompt: prompt(3, 4), length: 20})
		for range 10 {
			w.advance()
		}
		require.ErrorIs(w.t, w.Execute(&plugin.Step{Cached: []plugin.CachedRequest{{
			ID: 0, Work: plugin.Work{NumComputed: 133, NumScheduled: 1}, NumOutput: plugin.NotCarried, Blocks: [][]int32{{7}},
		}}}), plugin.ErrRefused)
	})
	assertAllReplayed(t, w)
	assert.Equal(t, w.cfg.MaxModelLen, w.sequences[0].computed)
}

func TestOneTokenPromptsAndLastChunksAreRight(t *testing.T) {
	cfg := llama(t, 4, 8)
	cfg.MaxNumBatchedTokens = 8
	w := againstEager(t, cfg, func(w *workload) {
		w.add(sequence{prompt: prompt(1, 1), length: 6}, sequence{prompt: prompt(2, 8), joins: 1, length: 4}, sequence{prompt: prompt(3, 1), joins: 3, length: 3})
	})
	assert.Equal(t, map[string]int{"PrefillNoCache": 1, "ChunkedPrefill": 1, "DecodeOnly": 4}, w.states)
	assertAllReplayed(t, w)
}

func TestAStepWithDraftsIsOneReplayAndChangesNoToken(t *testing.T) {
	useSim(t)
	model := fixture.Load(t, "llama")
	w := startWorker(t, plugin.Config{ModelDir: model.Dir, DType: plugin.Float16, NumBlocks: 32, MaxNumSeqs: 4, NumSpeculativeTokens: 2})
	p := model.Prompts[1]
	n, replays := len(p.Tokens), simtest.Counter("replays")
	next := func(computed int, drafts ...int32) []int32 {
		return slices.Clone(w.step(t, plugin.Step{Cached: []plugin.CachedRequest{{
			ID: 1, Work: plugin.Work{NumComputed: computed, NumScheduled: 1 + len(drafts), Drafts: drafts}, NumOutput: plugin.NotCarried,
		}}})[0].Tokens)
	}
	w.step(t, plugin.Step{New: []plugin.NewRequest{{ID: 1, Work: plugin.Work{NumScheduled: n}, Prompt: p.Tokens, Blocks: [][]int32{{5, 2}}}}})
	assert.Equal(t, p.Greedy[1:3], next(n, p.Greedy[1], p.Greedy[2]^1))
	assert.Equal(t, replays+1, simtest.Counter("replays"))
	assert.Equal(t, p.Greedy[3:4], next(n+2))
	assert.Equal(t, replays+2, simtest.Counter("replays"))
}

func TestDraftsUseTheFusedOperatorEvenIfDecodesDoNot(t *testing.T) {
	const layers = 2
	cfg := llama(t, 1, 2)
	cfg.NumSpeculativeTokens, cfg.AdditionalConfig = 2, `{"decode_attention":"paged"}`
	w := startWorker(t, cfg)
	w.step(t, plugin.Step{New: []plugin.NewRequest{{Work: plugin.Work{NumScheduled: 3}, Prompt: prompt(1, 3), Blocks: [][]int32{{0}}}}})
	fused, paged := simtest.Counter("aclnnFusedInferAttentionScoreV3"), simtest.Counter("aclnnIncreFlashAttentionV4")
	require.NoError(t, w.Execute(&plugin.Step{Cached: []plugin.CachedRequest{{
		Work: plugin.Work{NumComputed: 3, NumScheduled: 3, Drafts: []int32{4, 5}}, NumOutput: plugin.NotCarried,
	}}}))
	out, err := w.Sample(nil)
	require.NoError(t, err)
	assert.Equal(t, "SpecDecoding", out.AttentionState)
	assert.Equal(t, fused+layers, simtest.Counter("aclnnFusedInferAttentionScoreV3"))
	assert.Equal(t, paged, simtest.Counter("aclnnIncreFlashAttentionV4"))
}

func TestPaddingInAFullPool(t *testing.T) {
	for name, c := range map[string]struct {
		sizes, release string
		fallbacks      int
	}{
		"has spare blocks":                            {`{}`, "8.5.0", 0},
		"beyond them, runs eagerly":                   {`{"cudagraph_capture_sizes":[1]}`, "8.5.0", 2},
		"needs none if shared blocks are not counted": {`{"cudagraph_capture_sizes":[1]}`, "9.1.0", 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("BELAY_SIM_VERSION", c.release)
			// Each of 17 requests reads a shared block and its own: all 34 there are.
			cfg := llama(t, 34, 34)
			cfg.CompilationConfig = c.sizes
			prefix := prompt(0, blockSize)
			w := againstEager(t, cfg, func(w *workload) {
				w.add(sequence{prompt: prefix, length: 1})
				for i := range 17 {
					w.add(sequence{prompt: slices.Concat(prefix, prompt(i, 2)), shared: []int32{0}, joins: 1, length: 3})
				}
			})
			assert.Equal(t, []int{17, 17}, w.decodeSizes)
			assert.Equal(t, map[string]int{"graph_replays": 2 - c.fallbacks, "graph_fallbacks": c.fallbacks}, w.counters)
		})
	}
}

// Only without an executor does the worker spare a prompt's other tokens the last MLP.
func TestWithoutGraphsThereIsNoExecutor(t *testing.T) {
	for name, cfg := range map[string]plugin.Config{
		"enforce eager": {EnforceEager: true},
		"mode NONE":     {CompilationConfig: `{"cudagraph_mode":"NONE"}`},
		"two ranks":     {EnforceEager: true, TensorParallelSize: 2},
	} {
		t.Run(name, func(t *testing.T) {
			useSim(t)
			model := fixture.Load(t, "llama")
			cfg.ModelDir, cfg.DType, cfg.NumBlocks, cfg.MaxNumSeqs = model.Dir, plugin.Float16, 32, 4
			p := model.Prompts[1]
			w := newWorkload(t, cfg, sequence{prompt: p.Tokens, length: len(p.Greedy)})
			assert.Equal(t, p.Greedy, w.finish()[0])
			assert.Empty(t, w.counters, "only an executor has any")
		})
	}
}

func captureLog(t *testing.T) *strings.Builder {
	log, before := new(strings.Builder), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return log
}

func TestADriverWithoutGraphsSaysSoOnceAndRunsEagerly(t *testing.T) {
	for _, lacks := range []string{"1", "update"} {
		t.Run(lacks, func(t *testing.T) {
			t.Setenv("BELAY_SIM_NO_CAPTURE", lacks)
			log := captureLog(t)
			w := againstEager(t, llama(t, 4, 8), func(w *workload) { w.add(sequence{prompt: prompt(1, 5), length: 4}) })
			assert.Equal(t, map[string]int{"graph_replays": 0, "graph_fallbacks": 3}, w.counters)
			assert.Regexp(t, `^[^\n]*WARN[^\n]*runs eagerly[^\n]*207000[^\n]*25.0.RC1[^\n]*\n$`, log.String())
		})
	}
}

func TestTooFewStreamsNamesTheCountsAndTheSetting(t *testing.T) {
	t.Setenv("BELAY_SIM_STREAMS", "5")
	err := loadWorker(t, llama(t, 20, 32)).WarmUp()
	require.ErrorIs(t, err, plugin.ErrRefused)
	assert.ErrorContains(t, err, "6 graphs are needed, but the device's free streams hold 3; list fewer cudagraph_capture_sizes")
}

func TestAFailedLaunchEndsACaptureOrAReplayCleanly(t *testing.T) {
	var launches int64
	t.Run("no fault", func(t *testing.T) {
		startWorker(t, llama(t, 1, 4))
		launches = simtest.Counter("launches")
	})
	// The eager step and the capture launch the same operators, of which the seventh is
	// the first attention. The last two launches are updates.
	step := (launches - 2) / 2
	for n, attention := range map[int64]bool{
		1: false, step + 1: false, step + 6: false, step + 7: true, step + 8: false, launches - 1: true, launches: true,
	} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			t.Setenv("BELAY_SIM_FAULT", fmt.Sprint("launch:", n))
			err := loadWorker(t, llama(t, 1, 4)).WarmUp()
			require.ErrorContains(t, err, "fault injected")
			assert.Equal(t, attention, strings.Contains(err.Error(), "aclnnFusedInferAttentionScoreV3"))
			assert.Equal(t, n > step, strings.Contains(err.Error(), "--enforce-eager"))
		})
	}
}

func TestGraphSizes(t *testing.T) {
	for _, c := range []struct {
		seqs   int
		config string
		want   []int
	}{
		{1, "", []int{1}},
		{3, "{}", []int{1, 2, 3}},
		{20, `{"mode":3}`, []int{1, 2, 4, 8, 16, 20}},
		{64, `{"max_cudagraph_capture_size":12}`, []int{1, 2, 4, 8, 12, 64}},
		{20, `{"cudagraph_capture_sizes":[64,8,3,8]}`, []int{3, 8, 20}},
		{20, `{"cudagraph_capture_sizes":[16,2],"max_cudagraph_capture_size":8}`, []int{2, 20}},
		{20, `{"cudagraph_capture_sizes":[]}`, []int{20}},
		{2, `{"cudagraph_capture_sizes":null,"level":0,"cudagraph_mode":"full_decode_only"}`, []int{1, 2}},
		{20, `{"cudagraph_mode":"NONE"}`, nil},
		{20, `{"cudagraph_mode":0}`, nil},
		{20, `{"level":0}`, nil},
	} {
		got, err := graphSizes(plugin.Config{MaxNumSeqs: c.seqs, CompilationConfig: c.config}, 1)
		require.NoError(t, err)
		assert.Equal(t, c.want, got, "%+v", c)
	}
	got, err := graphSizes(plugin.Config{MaxNumSeqs: 600}, 1)
	require.NoError(t, err)
	assert.Equal(t, []int{248, 256, 272}, got[33:36])
	assert.Equal(t, []int{496, 512, 600}, got[49:])
	assert.Equal(t, []int{1, 2, 4, 5}, usableSizes(got, 5))
}

func TestGraphSizesCountTokensWithDrafts(t *testing.T) {
	for config, want := range map[string][]int{
		`{}`: {1, 2, 4, 8, 16, 20},
		`{"cudagraph_capture_sizes":[1,4,6,12,400]}`: {1, 2, 3, 20},
		`{"max_cudagraph_capture_size":24}`:          {1, 2, 4, 6, 20},
	} {
		got, err := graphSizes(plugin.Config{MaxNumSeqs: 32, MaxNumBatchedTokens: 83, CompilationConfig: config}, 4)
		require.NoError(t, err)
		assert.Equal(t, want, got, config)
	}
}

func TestAStepWithDraftsThatNoGraphHoldsRunsEagerly(t *testing.T) {
	for name, c := range map[string]struct{ tokens, promptLength, fallbacks int }{
		"both fit":                            {8, 2, 0},
		"the padded step exceeds the budget":  {7, 2, 1},
		"a request is shorter than its width": {8, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := llama(t, 2, 4)
			cfg.NumSpeculativeTokens, cfg.MaxNumBatchedTokens = 3, c.tokens
			// In the second step each has one draft.
			w := againstEager(t, cfg, func(w *workload) {
				for i := range 2 {
					w.add(sequence{prompt: prompt(i, c.promptLength), length: 3, guesses: []int32{0, 0, 0}})
				}
			})
			assert.Equal(t, 1, w.states["SpecDecoding"])
			assert.Equal(t, c.fallbacks, w.counters["graph_fallbacks"])
			assert.Equal(t, w.states["DecodeOnly"]+1-c.fallbacks, w.counters["graph_replays"])
		})
	}
}

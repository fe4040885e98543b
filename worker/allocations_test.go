package worker_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
)

func TestASteadyDecodeStepWithAnAdapterAllocatesNothing(t *testing.T) {
	adapter := fixture.LoadAdapter(t, "llama-all")
	read := func(file string) []byte {
		data, err := os.ReadFile(filepath.Join(adapter.Dir, file))
		require.NoError(t, err)
		return data
	}
	controls := plugin.Controls{LoadAdapters: []plugin.Adapter{{ID: 1, Config: read("adapter_config.json"), Weights: read("adapter_model.safetensors")}}}
	cfg := plugin.Config{ModelDir: fixture.Load(t, adapter.Base).Dir, MaxLoRAs: 2, MaxLoRARank: adapter.Rank}
	assert.Zero(t, decodeAllocations(t, cfg, controls, plugin.NewRequest{Adapter: 1}))
}

func TestASteadyDecodeStepAfterAnImageAllocatesNothing(t *testing.T) {
	const side = 28
	image := plugin.Image{Start: 1, Len: 4, Width: 2 * side, Height: 2 * side, RGB: make([]byte, 3*4*side*side), Std: [3]float32{1, 1, 1}}
	cfg := plugin.Config{ModelDir: fixture.LoadVision(t, "qwen2.5-vl").Dir, MaxImagePixels: 4 * side * side}
	assert.Zero(t, decodeAllocations(t, cfg, plugin.Controls{Pixels: []plugin.Pixels{{RGB: image.RGB}}}, plugin.NewRequest{Images: []plugin.Image{image}}))
}

// decodeAllocations counts those of 10 steps on the CPU, in which r decodes beside a plain request.
func decodeAllocations(t *testing.T, cfg plugin.Config, controls plugin.Controls, r plugin.NewRequest) float64 {
	cfg.MaxModelLen, cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens, cfg.BlockSize, cfg.NumBlocks, cfg.Threads = 32, 2, 32, 32, 2, 1
	w, err := cpu.New("test").NewWorker(cfg)
	require.NoError(t, err)
	defer func() { assert.NoError(t, w.Close()) }()
	_, err = w.LoadModel()
	require.NoError(t, err)
	_, err = w.AvailableMemory()
	require.NoError(t, err)
	_, err = w.InitCache(plugin.CacheConfig{NumBlocks: 2, MaxNumSeqs: 2, MaxModelLen: 32, MaxNumBatchedTokens: 32, BlockSizes: []int{32}})
	require.NoError(t, err)
	require.NoError(t, w.WarmUp())
	run := func(step *plugin.Step) {
		if err := w.Execute(step); err != nil {
			t.Fatal(err)
		}
		if _, err := w.Sample(nil); err != nil {
			t.Fatal(err)
		}
	}

	prefill, decode := &plugin.Step{Controls: controls, New: []plugin.NewRequest{r, {}}}, &plugin.Step{}
	for i := range prefill.New {
		n := &prefill.New[i]
		n.ID, n.Prompt, n.NumScheduled, n.Blocks = plugin.RequestID(i), []int32{3, 4, 5, 6, 7, 8}, 6, [][]int32{{int32(i)}}
		decode.Cached = append(decode.Cached, plugin.CachedRequest{ID: n.ID, Work: plugin.Work{NumComputed: 6, NumScheduled: 1}, NumOutput: plugin.NotCarried})
	}
	run(prefill)
	// One run, after one to warm up, so that no allocation is averaged away.
	return testing.AllocsPerRun(1, func() {
		for range 10 {
			run(decode)
			for i := range decode.Cached {
				decode.Cached[i].NumComputed++
			}
		}
	})
}

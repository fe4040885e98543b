package worker

import (
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/nn"
)

// deviceWorker is the [plugin.Worker] of one device. It loads the model and
// allocates the KV pool, and leaves the steps to its runner.
type deviceWorker struct {
	settings settings
	dev      device.Device
	budget   budget
	newParts func(attention.Spec) (parts, error)

	// runner is set by LoadModel.
	runner *runner
	// memory is the device's memory just before the KV pool is allocated.
	memory device.Memory
}

func (w *deviceWorker) LoadModel() ([]plugin.CacheGroup, error) {
	if err := w.checkWeightsFit(); err != nil {
		return nil, err
	}
	if w.settings.rank == 0 {
		w.settings.logModel()
	}
	cfg, m := w.settings.cfg, w.settings.model
	parts, err := w.newParts(attention.Spec{
		Heads: m.Heads, KVHeads: m.KVHeads, HeadSize: m.HeadSize, Layers: m.Layers, Scale: m.Scale,
		BlockSize: cfg.BlockSize, MaxNumSeqs: cfg.MaxNumSeqs,
		MaxNumBatchedTokens: cfg.MaxNumBatchedTokens, MaxModelLen: cfg.MaxModelLen,
	})
	if err != nil {
		return nil, err
	}
	loaded, err := w.settings.load(w.dev, w.settings.rank, nn.Limits{
		MaxTokens:     cfg.MaxNumBatchedTokens,
		MaxLogitsRows: max(maxLogitsRows(cfg), promptSliceRows(cfg)),
		MaxPositions:  cfg.MaxModelLen,
		DType:         cfg.DType,
	})
	if err != nil {
		return nil, err
	}
	w.runner = newRunner(w.dev, loaded, parts, &w.settings)
	if err := w.dev.Sync(); err != nil {
		return nil, err
	}
	return []plugin.CacheGroup{{
		Kind:            plugin.FullAttention,
		Layers:          m.Layers,
		BlockSize:       cfg.BlockSize,
		KernelBlockSize: parts.layout.KernelBlockSize,
		PageBytes:       parts.layout.PageBytes,
	}}, nil
}

func (w *deviceWorker) AvailableMemory() (_ int64, err error) {
	if profiler, ok := w.dev.(device.Profiler); ok {
		if err := profiler.Profile(w.runner.runLargestSteps); err != nil {
			return 0, fmt.Errorf("profiling the largest steps, which --max-num-batched-tokens and --max-num-seqs bound: %w", err)
		}
	}
	if w.memory, err = w.dev.Memory(); err != nil {
		return 0, err
	}
	return w.poolBytes(w.memory)
}

func (w *deviceWorker) InitCache(cfg plugin.CacheConfig) (_ plugin.Limits, err error) {
	if err := w.checkCacheConfig(cfg); err != nil {
		return plugin.Limits{}, err
	}
	caches := make([]attention.Cache, w.settings.model.Layers)
	for layer := range caches {
		if caches[layer], err = w.runner.parts.backend.NewCache(cfg.NumBlocks); err != nil {
			return plugin.Limits{}, fmt.Errorf("allocating %d KV blocks for layer %d: %w", cfg.NumBlocks, layer, err)
		}
	}
	return w.runner.setCache(caches, cfg), nil
}

// checkCacheConfig lets the host ask for less than the buffers were sized for.
func (w *deviceWorker) checkCacheConfig(cfg plugin.CacheConfig) error {
	room := w.usable(w.memory.FreeAtOpen-w.memory.Used) / w.blockBytes()
	for _, s := range [...]struct {
		name        string
		value, most int
	}{
		{"NumBlocks", cfg.NumBlocks, int(room)},
		{"MaxNumSeqs", cfg.MaxNumSeqs, w.settings.cfg.MaxNumSeqs},
		{"MaxModelLen", cfg.MaxModelLen, w.settings.cfg.MaxModelLen},
		{"MaxNumBatchedTokens", cfg.MaxNumBatchedTokens, w.settings.cfg.MaxNumBatchedTokens},
	} {
		if s.value < 1 || s.value > s.most {
			return plugin.Refuse("InitCache: %s is %d, but this worker takes from 1 to %d", s.name, s.value, s.most)
		}
	}
	if want := []int{w.settings.cfg.BlockSize}; !slices.Equal(cfg.BlockSizes, want) {
		return plugin.Refuse("InitCache: BlockSizes is %v, but the cache groups have %v", cfg.BlockSizes, want)
	}
	if want := []int{w.layout().KernelBlockSize}; len(cfg.KernelBlockSizes) > 0 && !slices.Equal(cfg.KernelBlockSizes, want) {
		return plugin.Refuse("InitCache: KernelBlockSizes is %v, but the cache groups have %v", cfg.KernelBlockSizes, want)
	}
	return nil
}

func (w *deviceWorker) WarmUp() error {
	if executor := w.runner.parts.executor; executor != nil {
		if err := executor.WarmUp(w.runner.runDummy); err != nil {
			return err
		}
	}
	// Steps allocate too little to start a collection, so the loader's garbage would stay.
	debug.FreeOSMemory()
	return w.dev.Sync()
}

func (w *deviceWorker) Execute(step *plugin.Step) error { return w.runner.launch(step) }

func (w *deviceWorker) Sample(masks []plugin.Mask) (*plugin.Output, error) {
	return w.runner.sample(masks)
}

func (w *deviceWorker) Close() error { return w.dev.Close() }

// layout returns how the attention backend keeps its cache.
func (w *deviceWorker) layout() attention.Layout { return w.runner.parts.layout }

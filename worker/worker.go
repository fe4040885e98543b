package worker

import (
	"cmp"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
)

// deviceWorker is the [plugin.Worker] of one device. It loads the model and
// allocates the KV pool, and leaves the steps to its runner.
type deviceWorker struct {
	settings settings
	dev      device.Device
	budget   budget
	newParts func() (parts, error)
	// newAdapter makes an adapter that has no backend.
	newAdapter func(BatchShape) (BatchAdapter, error)

	// runner is set by LoadModel.
	runner *runner
	// memory is the device's memory just before the KV pool is allocated.
	memory device.Memory
}

func (w *deviceWorker) LoadModel() ([]plugin.CacheGroup, error) {
	if w.settings.rank == 0 {
		// This comes first, as it may be why the weights do not fit.
		w.logGrouped()
	}
	if err := w.checkWeightsFit(); err != nil {
		return nil, err
	}
	if w.settings.rank == 0 {
		w.settings.logModel()
	}
	cfg := w.settings.cfg
	parts, err := w.newParts()
	if err != nil {
		return nil, err
	}
	loaded, err := w.settings.load(w.dev, w.settings.rank, parts.perLayer(len(w.settings.model.Mixers)), program.Limits{
		MaxTokens:     cfg.MaxNumBatchedTokens,
		MaxLogitsRows: max(maxLogitsRows(cfg), promptSliceRows(cfg)),
		MaxPositions:  cfg.MaxModelLen,
		DType:         cfg.DType,
	})
	if err != nil {
		return nil, err
	}
	if tower := loaded.Tower(); tower != nil {
		parts.indices, err = newIndexStager(w.newAdapter, max(tower.MaxPatches(), cfg.MaxNumBatchedTokens))
	} else if w.settings.model.TokenTypes > 0 {
		parts.indices, err = newIndexStager(w.newAdapter, cfg.MaxNumBatchedTokens)
	}
	if err != nil {
		return nil, fmt.Errorf("InputBatch adapter: %w", err)
	}
	w.runner = newRunner(w.dev, loaded, parts, &w.settings)
	if err := w.dev.Sync(); err != nil {
		return nil, err
	}
	return slices.Clone(parts.shape.Groups), nil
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
	w.logWeights()
	return w.poolBytes(w.memory)
}

func (w *deviceWorker) InitCache(cfg plugin.CacheConfig) (_ plugin.Limits, err error) {
	if len(cfg.GroupBlocks) == 0 && len(w.groups()) > 0 {
		cfg.GroupBlocks = []int{cfg.NumBlocks}
	}
	if err := cmp.Or(w.checkPools(cfg.GroupBlocks), w.checkCacheConfig(cfg)); err != nil {
		return plugin.Limits{}, err
	}
	for i, g := range w.groups() {
		for _, layer := range g.layers {
			if w.runner.caches[layer], err = g.backend.NewCache(cfg.GroupBlocks[i]); err != nil {
				return plugin.Limits{}, fmt.Errorf("allocating %d KV blocks for layer %d: %w", cfg.GroupBlocks[i], layer, err)
			}
		}
	}
	return w.runner.setBounds(cfg), nil
}

// checkCacheConfig lets the host ask for less than the buffers were sized for.
func (w *deviceWorker) checkCacheConfig(cfg plugin.CacheConfig) error {
	for _, s := range [...]struct {
		name        string
		value, most int
	}{
		{"MaxNumSeqs", cfg.MaxNumSeqs, w.settings.cfg.MaxNumSeqs},
		{"MaxModelLen", cfg.MaxModelLen, w.settings.cfg.MaxModelLen},
		{"MaxNumBatchedTokens", cfg.MaxNumBatchedTokens, w.settings.cfg.MaxNumBatchedTokens},
	} {
		if s.value < 1 || s.value > s.most {
			return plugin.Refuse("InitCache: %s is %d, but this worker takes from 1 to %d", s.name, s.value, s.most)
		}
	}
	var sizes, kernelSizes []int
	for _, g := range w.runner.parts.shape.Groups {
		sizes, kernelSizes = append(sizes, g.BlockSize), append(kernelSizes, g.KernelBlockSize)
	}
	if !slices.Equal(cfg.BlockSizes, sizes) {
		return plugin.Refuse("InitCache: BlockSizes is %v, but the cache groups have %v", cfg.BlockSizes, sizes)
	}
	if len(cfg.KernelBlockSizes) > 0 && !slices.Equal(cfg.KernelBlockSizes, kernelSizes) {
		return plugin.Refuse("InitCache: KernelBlockSizes is %v, but the cache groups have %v", cfg.KernelBlockSizes, kernelSizes)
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

func (w *deviceWorker) groups() []group { return w.runner.parts.groups }

package worker

import (
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/model"
)

// phase is a point in a worker's life, named for the call that is due.
type phase string

const (
	dueLoadModel       phase = "LoadModel"
	dueAvailableMemory phase = "AvailableMemory"
	dueInitCache       phase = "InitCache"
	dueWarmUp          phase = "WarmUp"
	dueExecute         phase = "Execute"
	dueSample          phase = "Sample"
	// failed follows an error that left the device in an unknown state.
	failed phase = "Close"
	closed phase = "closed"
)

// deviceWorker is the life cycle of a [plugin.Worker]. Its steps are the runner's.
type deviceWorker struct {
	plan
	dev      device.Device
	budget   budget
	newParts func(attention.Spec) (parts, error)

	phase phase
	parts
	runner *runner
	// memory is the device's account before the KV pool is allocated.
	memory device.Memory
}

// advance runs the call that is due and moves on to next, unless it is refused.
func (w *deviceWorker) advance(call, next phase, run func() error) error {
	switch w.phase {
	case call:
	case closed:
		return plugin.Refuse("%s was called after Close", call)
	case failed:
		return fmt.Errorf("%s was called on a worker that has failed", call)
	default:
		return plugin.Refuse("%s was called out of order: %s is due", call, w.phase)
	}
	err := run()
	if err == nil {
		w.phase = next
	} else if !errors.Is(err, plugin.ErrRefused) {
		w.phase = failed
	}
	return err
}

func (w *deviceWorker) LoadModel() ([]plugin.CacheGroup, error) {
	if err := w.advance(dueLoadModel, dueAvailableMemory, w.loadModel); err != nil {
		return nil, err
	}
	return []plugin.CacheGroup{{
		Kind:            plugin.FullAttention,
		Layers:          w.model.Layers,
		BlockSize:       w.cfg.BlockSize,
		KernelBlockSize: w.layout.KernelBlockSize,
		PageBytes:       w.layout.PageBytes,
	}}, nil
}

func (w *deviceWorker) loadModel() error {
	if err := w.checkWeightsFit(); err != nil {
		return err
	}
	cfg, m := w.cfg, w.model
	var err error
	w.parts, err = w.newParts(attention.Spec{
		Heads: m.Heads, KVHeads: m.KVHeads, HeadSize: m.HeadSize, Layers: m.Layers, Scale: m.Scale,
		BlockSize: cfg.BlockSize, MaxNumSeqs: cfg.MaxNumSeqs,
		MaxNumBatchedTokens: cfg.MaxNumBatchedTokens, MaxModelLen: cfg.MaxModelLen,
	})
	if err != nil {
		return err
	}
	loaded, err := w.load(w.dev, model.Limits{
		MaxTokens:     cfg.MaxNumBatchedTokens,
		MaxLogitsRows: max(maxLogitsRows(cfg), promptSliceRows(cfg)),
		MaxPositions:  cfg.MaxModelLen,
	})
	if err != nil {
		return err
	}
	w.runner = newRunner(w.dev, loaded, w.parts, &w.plan)
	return w.dev.Sync()
}

func (w *deviceWorker) AvailableMemory() (int64, error) {
	var bytes int64
	err := w.advance(dueAvailableMemory, dueInitCache, func() (err error) {
		if profiler, ok := w.dev.(device.Profiler); ok {
			if err := profiler.Profile(w.runner.runLargestSteps); err != nil {
				return fmt.Errorf("profiling the largest steps, which --max-num-batched-tokens and --max-num-seqs bound: %w", err)
			}
		}
		if w.memory, err = w.dev.Memory(); err == nil {
			bytes, err = w.poolBytes(w.memory)
		}
		return err
	})
	return bytes, err
}

func (w *deviceWorker) InitCache(cfg plugin.CacheConfig) (plugin.Limits, error) {
	err := w.advance(dueInitCache, dueWarmUp, func() (err error) {
		if err := w.checkCacheConfig(cfg); err != nil {
			return err
		}
		caches := make([]attention.Cache, w.model.Layers)
		for layer := range caches {
			if caches[layer], err = w.backend.NewCache(cfg.NumBlocks); err != nil {
				return fmt.Errorf("allocating %d KV blocks for layer %d: %w", cfg.NumBlocks, layer, err)
			}
		}
		w.runner.attach(caches, cfg)
		return nil
	})
	if err != nil {
		return plugin.Limits{}, err
	}
	return plugin.Limits{MaxBlocksPerStep: w.runner.bounds.maxBlocksPerStep}, nil
}

// checkCacheConfig lets the host ask for less than the buffers were sized for.
func (w *deviceWorker) checkCacheConfig(cfg plugin.CacheConfig) error {
	room := w.usable(w.memory.FreeAtOpen-w.memory.Used) / w.blockBytes()
	for _, s := range [...]struct {
		name        string
		value, most int
	}{
		{"NumBlocks", cfg.NumBlocks, int(room)},
		{"MaxNumSeqs", cfg.MaxNumSeqs, w.cfg.MaxNumSeqs},
		{"MaxModelLen", cfg.MaxModelLen, w.cfg.MaxModelLen},
		{"MaxNumBatchedTokens", cfg.MaxNumBatchedTokens, w.cfg.MaxNumBatchedTokens},
	} {
		if s.value < 1 || s.value > s.most {
			return plugin.Refuse("InitCache: %s is %d, but this worker takes from 1 to %d", s.name, s.value, s.most)
		}
	}
	if want := []int{w.cfg.BlockSize}; !slices.Equal(cfg.BlockSizes, want) {
		return plugin.Refuse("InitCache: BlockSizes is %v, but the cache groups have %v", cfg.BlockSizes, want)
	}
	if want := []int{w.layout.KernelBlockSize}; len(cfg.KernelBlockSizes) > 0 && !slices.Equal(cfg.KernelBlockSizes, want) {
		return plugin.Refuse("InitCache: KernelBlockSizes is %v, but the cache groups have %v", cfg.KernelBlockSizes, want)
	}
	return nil
}

func (w *deviceWorker) WarmUp() error {
	return w.advance(dueWarmUp, dueExecute, func() error {
		if w.executor != nil {
			if err := w.executor.WarmUp(w.runner.runDummy); err != nil {
				return err
			}
		}
		return w.dev.Sync()
	})
}

func (w *deviceWorker) Execute(step *plugin.Step) error {
	next := dueSample
	if step.Empty() {
		next = dueExecute
	}
	return w.advance(dueExecute, next, func() error { return w.runner.start(step) })
}

func (w *deviceWorker) Sample(masks []plugin.Mask) (*plugin.Output, error) {
	var out *plugin.Output
	err := w.advance(dueSample, dueExecute, func() (err error) {
		out, err = w.runner.sample(masks)
		return err
	})
	return out, err
}

func (w *deviceWorker) Close() error {
	if w.phase == closed {
		return nil
	}
	w.phase = closed
	return w.dev.Close()
}

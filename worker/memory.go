package worker

import (
	"cmp"
	"fmt"
	"math"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

const defaultMemoryUtilization = 0.9

// budget is the device memory for weights, activations and the KV pool together.
type budget struct {
	bytes int64
	// source says where the figure comes from, and remedy how to raise it.
	source, remedy string
}

// newBudget returns the settings' share of the device. A pool of a fixed size
// beats the share, and is bounded only by what is free.
func newBudget(dev device.Device, cfg plugin.Config) (budget, error) {
	m, err := dev.Memory()
	if err != nil {
		return budget{}, err
	}
	if cfg.NumBlocks > 0 || cfg.KVCacheBytes > 0 {
		return budget{m.FreeAtOpen, "all that is free", "free some of the device's memory"}, nil
	}
	share := cmp.Or(cfg.MemoryUtilization, defaultMemoryUtilization)
	b := budget{
		bytes:  int64(float64(m.Total) * share),
		source: fmt.Sprintf("%v of %s", share, size(m.Total)),
		remedy: "raise --gpu-memory-utilization",
	}
	if b.bytes > m.FreeAtOpen {
		return budget{}, plugin.Refuse("not enough memory: the budget is %s (%s), but only %s is free; lower --gpu-memory-utilization to %.2f, or stop what else uses the device",
			size(b.bytes), b.source, size(m.FreeAtOpen), float64(m.FreeAtOpen*100/m.Total)/100)
	}
	return b, nil
}

// weightBytes is a lower bound. A platform that quantizes at load may keep some
// weights wider than the rest.
func (p *plan) weightBytes() int64 {
	m := &p.model
	if p.cfg.Quantization != m.Quantization {
		return m.Parameters * int64(p.cfg.WeightSize())
	}
	return m.Int8Parameters + (m.Parameters-m.Int8Parameters)*int64(p.cfg.DType.Size())
}

// checkWeightsFit refuses a model before any of it is read.
func (w *deviceWorker) checkWeightsFit() error {
	weights, b := w.weightBytes(), w.budget
	if weights <= b.bytes {
		return nil
	}
	smaller := "a smaller model"
	if w.description.Has(plugin.TensorParallel) {
		smaller = "a larger --tensor-parallel-size or " + smaller
	}
	if w.cfg.WeightSize() > 2 {
		smaller += " or a 16-bit --dtype"
	}
	return plugin.Refuse("not enough memory: budget %s (%s), weights %s, so a shortfall of %s before any activations or KV cache; %s, or use %s",
		size(b.bytes), b.source, size(weights), size(weights-b.bytes), b.remedy, smaller)
}

// blockBytes returns the size of one block in all layers.
func (w *deviceWorker) blockBytes() int64 { return w.layout.PageBytes * int64(w.model.Layers) }

// poolOverhead returns what the KV cache takes besides the host's blocks.
func (w *deviceWorker) poolOverhead() int64 {
	return int64(w.layout.SpareBlocks)*w.blockBytes() + int64(w.model.Layers)*w.layout.RoundingBytes
}

// blocksIn returns the largest pool that fits in so many bytes.
func (w *deviceWorker) blocksIn(bytes int64) int64 {
	return (bytes - w.poolOverhead()) / w.blockBytes()
}

// maxBlocks returns the largest pool whose slots all fit in an int32.
func (w *deviceWorker) maxBlocks() int64 {
	return int64(math.MaxInt32/w.cfg.BlockSize - w.layout.SpareBlocks)
}

// poolBlocks returns the size of the host's pool, given the device's memory with
// everything else in place.
func (w *deviceWorker) poolBlocks(m device.Memory) (int64, error) {
	cfg, block := w.cfg, w.blockBytes()
	fits := min(w.blocksIn(w.budget.bytes-m.Used), w.maxBlocks())
	oneRequest := int64(shapeOf(cfg, w.layout).BlocksFor(cfg.MaxModelLen))
	switch {
	case cfg.NumBlocks > 0:
		return w.fixedPool(m, int64(cfg.NumBlocks), fits, "--num-gpu-blocks-override")
	case cfg.KVCacheBytes >= block:
		return w.fixedPool(m, cfg.KVCacheBytes/block, fits, "--kv-cache-memory-bytes")
	case cfg.KVCacheBytes > 0:
		return 0, plugin.Refuse("--kv-cache-memory-bytes is %d, but one block takes %d, and a request of --max-model-len %d takes %d",
			cfg.KVCacheBytes, block, cfg.MaxModelLen, oneRequest*block)
	case fits < 1:
		return 0, w.shortfall(m, oneRequest, "--max-model-len")
	case cfg.MemoryUtilization == 0 && m.DefaultKV > 0:
		return min(max(m.DefaultKV/block, oneRequest), fits), nil
	}
	return fits, nil
}

func (w *deviceWorker) fixedPool(m device.Memory, blocks, fits int64, flag string) (int64, error) {
	if most := w.maxBlocks(); blocks > most {
		return 0, plugin.Refuse("%s asks for %d blocks, but at most %d of %d tokens can be addressed", flag, blocks, most, w.cfg.BlockSize)
	}
	if blocks > fits {
		return 0, w.shortfall(m, blocks, flag)
	}
	return blocks, nil
}

// shortfall explains why a pool, whose size the flag sets, does not fit.
func (w *deviceWorker) shortfall(m device.Memory, blocks int64, flag string) error {
	b, weights := w.budget, min(w.weightBytes(), m.Used)
	kv := blocks*w.blockBytes() + w.poolOverhead()
	return plugin.Refuse("not enough memory: budget %s (%s), weights %s, activations %s, KV cache %s for %d tokens, so a shortfall of %s; %s, or lower %s, --max-num-batched-tokens or --max-num-seqs",
		size(b.bytes), b.source, size(weights), size(m.Used-weights), size(kv), blocks*int64(w.cfg.BlockSize),
		size(m.Used+kv-b.bytes), b.remedy, flag)
}

// size formats a number of bytes for people.
func size(bytes int64) string {
	switch {
	case bytes >= 1<<30:
		return fmt.Sprintf("%.2f GiB", float64(bytes)/(1<<30))
	case bytes >= 1<<20:
		return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
	case bytes >= 1<<10:
		return fmt.Sprintf("%.1f KiB", float64(bytes)/(1<<10))
	}
	return fmt.Sprintf("%d B", bytes)
}

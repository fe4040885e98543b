package platform

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/belay-engine/belay/plugin"
)

// Layout is what a loaded plugin settled on. A restarted one must match it.
type Layout struct {
	// Config's NumBlocks is set.
	Config     plugin.Config
	Model      plugin.Model
	Limits     plugin.Limits
	BlockBytes int64
}

// Negotiate has the plugin decide the settings, and checks its answer.
func (p *Plugin) Negotiate(ctx context.Context, cfg plugin.Config) (plugin.Setup, error) {
	if err := checkOffered(p.Description, cfg); err != nil {
		return plugin.Setup{}, err
	}
	setup, err := p.Configure(ctx, cfg)
	if err != nil {
		return setup, err
	}
	got := setup.Config
	switch {
	case min(got.MaxModelLen, got.MaxNumSeqs, got.MaxNumBatchedTokens, got.BlockSize, setup.Model.VocabSize) < 1:
		return setup, fmt.Errorf("plugin %s left a size undecided: %+v, %+v", p.Candidate.Path, got, setup.Model)
	case !got.ChunkedPrefill && got.MaxNumBatchedTokens < got.MaxModelLen:
		return setup, fmt.Errorf("without chunked prefill, --max-num-batched-tokens (%d) must be at least --max-model-len (%d)", got.MaxNumBatchedTokens, got.MaxModelLen)
	}
	return setup, nil
}

// checkOffered refuses a setting that the platform does not declare. A plugin
// older than the setting would ignore it.
func checkOffered(d plugin.Description, cfg plugin.Config) error {
	switch {
	case cfg.DType != "" && len(d.DTypes) > 0 && !slices.Contains(d.DTypes, cfg.DType):
		return fmt.Errorf("%s cannot run in %s; it has %v. Use --dtype %s", d.Devices[0].Name, cfg.DType, d.DTypes, d.DTypes[0])
	case cfg.Quantization != "" && !d.Has(plugin.Quantizes(cfg.Quantization)):
		var schemes []string
		for _, c := range d.Capabilities {
			if scheme, ok := strings.CutPrefix(string(c), string(plugin.Quantizes(""))); ok {
				schemes = append(schemes, scheme)
			}
		}
		return fmt.Errorf("--quantization %s is not a scheme of the %s platform, which has: %s", cfg.Quantization, d.Name, orNone(schemes))
	case cfg.TensorParallelSize > 1 && !d.Has(plugin.TensorParallel):
		return fmt.Errorf("--tensor-parallel-size is %d, but the %s platform has no tensor parallelism", cfg.TensorParallelSize, d.Name)
	case cfg.NumSpeculativeTokens > 0 && (!d.Has(plugin.PromptLookup) || !d.Has(plugin.VerifyDrafts)):
		return fmt.Errorf("--speculative-config needs the capabilities %s and %s, which the %s platform lacks", plugin.PromptLookup, plugin.VerifyDrafts, d.Name)
	}
	return nil
}

// Load takes the plugin through the rest of its life cycle, up to the first step.
func (p *Plugin) Load(ctx context.Context, setup plugin.Setup) (Layout, error) {
	layout := Layout{Config: setup.Config, Model: setup.Model}
	cfg := &layout.Config
	if err := p.InitWorker(ctx, *cfg); err != nil {
		return layout, err
	}
	groups, err := p.LoadModel(ctx)
	if err != nil {
		return layout, err
	}
	if len(groups) != 1 || groups[0].Kind != plugin.FullAttention || groups[0].BlockSize != cfg.BlockSize || groups[0].Layers < 1 || groups[0].PageBytes < 1 {
		return layout, fmt.Errorf("plugin %s wants the KV cache groups %+v, but this host schedules one group, of kind %s with blocks of %d tokens",
			p.Candidate.Path, groups, plugin.FullAttention, cfg.BlockSize)
	}
	group := groups[0]
	layout.BlockBytes = group.PageBytes * int64(group.Layers)

	available, err := p.AvailableMemory(ctx)
	if err != nil {
		return layout, err
	}
	if cfg.NumBlocks, err = countBlocks(*cfg, available, layout.BlockBytes); err != nil {
		return layout, err
	}
	if group.KernelBlockSize == 0 {
		group.KernelBlockSize = group.BlockSize
	}
	layout.Limits, err = p.InitCache(ctx, plugin.CacheConfig{
		NumBlocks: cfg.NumBlocks, MaxNumSeqs: cfg.MaxNumSeqs, MaxModelLen: cfg.MaxModelLen, MaxNumBatchedTokens: cfg.MaxNumBatchedTokens,
		BlockSizes: []int{group.BlockSize}, KernelBlockSizes: []int{group.KernelBlockSize},
	})
	if err != nil {
		return layout, err
	}
	if most := layout.Limits.MaxBlocksPerStep; most != 0 && most*cfg.BlockSize < cfg.MaxModelLen {
		return layout, fmt.Errorf("a step on this device reads at most %d tokens, but one request may need %d. Lower --max-model-len", most*cfg.BlockSize, cfg.MaxModelLen)
	}
	return layout, p.WarmUp(ctx)
}

// countBlocks sizes the KV pool. It must hold the longest request, which would
// otherwise wait for ever.
func countBlocks(cfg plugin.Config, available, blockBytes int64) (int, error) {
	// A slot number is an int32.
	blocks := int(min(max(available, 0)/blockBytes, int64(math.MaxInt32/cfg.BlockSize-1)))
	setting := "--gpu-memory-utilization"
	switch {
	case cfg.NumBlocks > blocks:
		return 0, fmt.Errorf("--num-gpu-blocks-override is %d, but the device has room for %d KV blocks", cfg.NumBlocks, blocks)
	case cfg.NumBlocks > 0:
		blocks, setting = cfg.NumBlocks, fmt.Sprintf("--num-gpu-blocks-override (now %d)", cfg.NumBlocks)
	case cfg.KVCacheBytes > 0:
		setting = fmt.Sprintf("--kv-cache-memory-bytes (now %d)", cfg.KVCacheBytes)
	case cfg.MemoryUtilization > 0:
		setting += fmt.Sprintf(" (now %g)", cfg.MemoryUtilization)
	}
	switch tokens := blocks * cfg.BlockSize; {
	case tokens == 0:
		return 0, fmt.Errorf("too little memory for one KV block of %d bytes. Raise %s", blockBytes, setting)
	case tokens < cfg.MaxModelLen:
		return 0, fmt.Errorf("the KV cache holds %d tokens, but one request may need %d. Lower --max-model-len to %d, or raise %s",
			tokens, cfg.MaxModelLen, tokens, setting)
	}
	return blocks, nil
}

// Respawn starts the same plugin afresh, with the same revision, settings and
// block count. The process of p must have ended.
func (p *Plugin) Respawn(ctx context.Context, want Layout) (*Plugin, error) {
	options := p.options
	options.Revisions = []int{p.Revision()}
	fresh := probe(ctx, p.Candidate, options, namedTimeout)
	if fresh.Err == nil {
		fresh.Err = fresh.Plugin.reload(ctx, want)
	}
	if fresh.Err != nil {
		fresh.Close()
		return nil, fresh.Err
	}
	return fresh.Plugin, nil
}

func (p *Plugin) reload(ctx context.Context, want Layout) error {
	setup, err := p.Negotiate(ctx, want.Config)
	if err != nil {
		return err
	}
	got, err := p.Load(ctx, setup)
	if err == nil && !reflect.DeepEqual(got, want) {
		err = fmt.Errorf("plugin %s came back with other settings: %+v, not %+v", p.Candidate.Path, got, want)
	}
	return err
}

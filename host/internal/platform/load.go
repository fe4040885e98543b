package platform

import (
	"context"
	"fmt"
	"reflect"

	"github.com/belay-engine/belay/host/internal/fingerprint"
	"github.com/belay-engine/belay/plugin"
)

// Layout describes a loaded plugin. A restarted one must match it.
type Layout struct {
	// Config has the pool's size in NumBlocks, and a MaxModelLen that fits in it.
	Config     plugin.Config
	Model      plugin.Model
	Limits     plugin.Limits
	BlockBytes int64
	// Checkpoint records the files that were loaded. The caller of Load sets it.
	Checkpoint *fingerprint.Fingerprint
}

// Load takes the plugin through the rest of its life cycle, up to the first step.
// If the user chose no context length, the layout has the longest that fits.
func (p *Plugin) Load(ctx context.Context, setup Setup) (Layout, error) {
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
	if !setup.fitContext(cfg, cfg.NumBlocks) {
		return layout, fmt.Errorf("the KV cache holds %d tokens, but one request may need %d. Lower --max-model-len to %[1]d, or raise %[3]s",
			cfg.MaxModelLen, setup.Config.MaxModelLen, PoolFlag(setup.Config))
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
	if most := layout.Limits.MaxBlocksPerStep; most > 0 && !setup.fitContext(cfg, most) {
		return layout, fmt.Errorf("a step on this device reads at most %d tokens, but one request may need %d. Lower --max-model-len", cfg.MaxModelLen, setup.asked.MaxModelLen)
	}
	return layout, p.WarmUp(ctx)
}

// Respawn starts the same plugin afresh, with the same revision, settings, block
// count and checkpoint. The process of p must have ended. An error that matches
// [fingerprint.ErrChanged] is final; after any other, a later try may succeed.
func (p *Plugin) Respawn(ctx context.Context, want Layout) (*Plugin, error) {
	options := p.options
	options.Revisions = []int{p.Revision()}
	var fresh Probe
	err := want.Checkpoint.Guard(ctx, func() error {
		if fresh = probe(ctx, p.Candidate, options, namedTimeout); fresh.Err != nil {
			return fresh.Err
		}
		return fresh.Plugin.reload(ctx, want)
	})
	if err != nil {
		fresh.Close()
		return nil, err
	}
	return fresh.Plugin, nil
}

func (p *Plugin) reload(ctx context.Context, want Layout) error {
	setup, err := p.Negotiate(ctx, want.Config)
	if err != nil {
		return err
	}
	got, err := p.Load(ctx, setup)
	want.Checkpoint = nil // Respawn compares the files.
	if err == nil && !reflect.DeepEqual(got, want) {
		err = fmt.Errorf("plugin %s came back with other settings: %+v, not %+v", p.Candidate.Path, got, want)
	}
	return err
}

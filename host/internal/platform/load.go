package platform

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/belay-engine/belay/host/internal/fingerprint"
	"github.com/belay-engine/belay/host/internal/kvcache"
	"github.com/belay-engine/belay/plugin"
)

// Layout describes a loaded plugin. A restarted one must match it.
type Layout struct {
	// Config has the size of the full-attention pool, or else of the windows', in
	// NumBlocks, and a MaxModelLen that fits in every pool.
	Config plugin.Config
	Model  plugin.Model
	Groups []kvcache.Group
	// Checkpoint records the files that were loaded. The caller of Load sets it.
	Checkpoint *fingerprint.Fingerprint
}

// Load takes the plugin through the rest of its life cycle, up to the first step.
// If the user chose no context length, the layout has the longest that fits.
func (p *Plugin) Load(ctx context.Context, setup Setup) (Layout, error) {
	return p.load(ctx, setup, setup.sizePools)
}

// load has size set the size of each of the layout's pools, given the bytes for all.
func (p *Plugin) load(ctx context.Context, setup Setup, size func(*Layout, int64) error) (Layout, error) {
	layout := Layout{Config: setup.Config, Model: setup.Model}
	if err := p.InitWorker(ctx, layout.Config); err != nil {
		return layout, err
	}
	groups, err := p.LoadModel(ctx)
	if err != nil {
		return layout, err
	}
	for _, g := range groups {
		layout.Groups = append(layout.Groups, kvcache.Group{CacheGroup: g})
	}
	if err := setup.checkGroups(&layout); err != nil {
		return layout, fmt.Errorf("plugin %s %w", p.Candidate.Path, err)
	}
	available, err := p.AvailableMemory(ctx)
	if err != nil {
		return layout, err
	}
	if err := size(&layout, max(available, 0)); err != nil {
		return layout, err
	}
	limits, err := p.InitCache(ctx, layout.cacheConfig())
	if err != nil {
		return layout, err
	}
	if err := setup.applyLimits(&layout, limits); err != nil {
		return layout, err
	}
	return layout, p.WarmUp(ctx)
}

// cacheKinds lists the kinds of group that the host schedules, from that which needs
// the most blocks for a long request.
var cacheKinds = []plugin.CacheKind{plugin.FullAttention, plugin.SlidingWindow, plugin.RecurrentState}

// checkGroups refuses groups that the host cannot schedule, or did not offer to.
func (s Setup) checkGroups(l *Layout) error {
	if len(l.Groups) == 0 {
		if cfg := l.Config; cfg.Pooling == "" || cfg.ChunkedPrefill || cfg.PrefixCaching {
			return errors.New("wants no KV cache group, which takes pooling without chunked prefill or prefix caching")
		}
		return nil
	}
	for _, g := range l.Groups {
		if !slices.Contains(cacheKinds, g.Kind) || g.BlockSize != l.Config.BlockSize || g.Layers < 1 || g.PageBytes < 1 || g.Kind == plugin.SlidingWindow && g.Window < 1 {
			return fmt.Errorf("wants the KV cache group %+v, but this host schedules the kinds %v, with blocks of %d tokens", g.CacheGroup, cacheKinds, l.Config.BlockSize)
		}
	}
	if (len(l.Groups) > 1 || !l.has(plugin.FullAttention)) && !slices.Contains(s.asked.HostCapabilities, plugin.CacheGroups) {
		return fmt.Errorf("wants %d KV cache groups, the first of kind %s, but its host API revision carries only one of kind %s", len(l.Groups), l.Groups[0].Kind, plugin.FullAttention)
	}
	// Only now is it known whether the setting matters.
	if asked := s.asked.StateDType; asked != "" && asked != l.Config.StateDType && l.has(plugin.RecurrentState) {
		return fmt.Errorf("would keep the model's states in %q, but --mamba-ssm-cache-dtype is %s. Leave the flag out", l.Config.StateDType, asked)
	}
	return nil
}

func (l *Layout) cacheConfig() plugin.CacheConfig {
	cfg := plugin.CacheConfig{MaxNumSeqs: l.Config.MaxNumSeqs, MaxModelLen: l.Config.MaxModelLen, MaxNumBatchedTokens: l.Config.MaxNumBatchedTokens}
	for _, g := range l.Groups {
		cfg.GroupBlocks = append(cfg.GroupBlocks, g.NumBlocks)
		cfg.BlockSizes = append(cfg.BlockSizes, g.BlockSize)
		cfg.KernelBlockSizes = append(cfg.KernelBlockSizes, cmp.Or(g.KernelBlockSize, g.BlockSize))
	}
	if len(l.Groups) == 1 {
		cfg.NumBlocks, cfg.GroupBlocks = cfg.GroupBlocks[0], nil
	}
	return cfg
}

// applyLimits bounds the groups by what a step can read, and the context with them.
func (s Setup) applyLimits(l *Layout, limits plugin.Limits) error {
	if n := len(limits.GroupMaxBlocks); n != 0 && n != len(l.Groups) {
		return fmt.Errorf("the plugin has %d KV cache groups, but gives limits for %d", len(l.Groups), n)
	}
	for i := range l.Groups {
		most := limits.MaxBlocksPerStep
		if len(limits.GroupMaxBlocks) > 0 {
			most = limits.GroupMaxBlocks[i]
		}
		l.Groups[i].MaxRefs = max(most, 0)
	}
	longest := l.longestContext(func(g kvcache.Group) int { return cmp.Or(g.MaxRefs, math.MaxInt) }, math.MaxInt64)
	if longest < max(s.asked.MaxModelLen, 1) {
		return fmt.Errorf("a step on this device reads at most %d tokens, but one request may need %d. Lower --max-model-len", longest, l.Config.MaxModelLen)
	}
	l.Config.MaxModelLen = longest
	return nil
}

// Respawn starts the same plugin afresh, with the same revision, settings, pools
// and checkpoint. The process of p must have ended. An error that matches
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
	got, err := p.load(ctx, setup, want.repeatPools)
	want.Checkpoint = nil // Respawn compares the files.
	if err == nil && !reflect.DeepEqual(got, want) {
		err = fmt.Errorf("plugin %s came back with other settings: %+v, not %+v", p.Candidate.Path, got, want)
	}
	return err
}

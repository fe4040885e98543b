package host

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/belay-engine/belay/host/internal/fingerprint"
	"github.com/belay-engine/belay/host/internal/platform"
	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/plugin"
)

// startAndFetch starts the plugin while it finds the model, so that a missing
// device does not wait for a download to be reported. Weights are downloaded only
// if the rest of the checkpoint gives no reason to refuse it.
func startAndFetch(ctx context.Context, cfg Config, wanted plugin.Config) (p *platform.Plugin, dirs folders, err error) {
	var why string
	started := make(chan struct{})
	precheck := func(ctx context.Context, dirs folders) error {
		select {
		case <-started:
		case <-ctx.Done():
			return ctx.Err()
		}
		_, wanted, err := readFeatures(cfg, dirs, p.Description, wanted)
		if err != nil {
			return err
		}
		if err := p.Precheck(ctx, wanted); err != nil {
			return err
		}
		return cmp.Or(precheckTokenizer(dirs, cfg), checkDrafterTokens(cfg, dirs, wanted.Draft.Method))
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		if p, why, err = cfg.Plugins.start(ctx, cfg.Device, cfg.Logger); err != nil {
			return err
		}
		if err := p.CheckInvariance(); err != nil {
			return err
		}
		close(started)
		return nil
	})
	group.Go(func() (err error) {
		dirs, err = fetch(ctx, cfg, precheck)
		return err
	})
	if err := group.Wait(); err != nil {
		if p != nil {
			_ = p.Close() // The reason for giving up is the better error.
		}
		return nil, dirs, err
	}
	device := p.Description.Devices[0]
	attrs := []any{"device", p.Description.Name, "why", why, "chip", device.Name, "plugin", p.Candidate.Path, "revision", p.Revision()}
	if device.Simulated {
		attrs = append(attrs, "simulated", true)
	}
	cfg.Logger.Info("chose a device", attrs...)
	return p, dirs, nil
}

// load loads the model, and records its files for a restart to compare.
func load(ctx context.Context, cfg Config, p *platform.Plugin, wanted plugin.Config, dirs folders, f features) (layout platform.Layout, text *textModel, err error) {
	checkpoint, err := fingerprint.Take(ctx, wanted.ModelPath(), dirs.drafter)
	if err != nil {
		return layout, nil, err
	}
	if err := checkpoint.Guard(ctx, func() (err error) {
		layout, text, err = loadWeightsAndText(ctx, cfg, p, wanted, dirs, f)
		return err
	}); err != nil {
		return layout, nil, err
	}
	layout.Checkpoint = checkpoint
	attrs := []any{"architecture", layout.Model.Architecture, "dtype", layout.Config.DType,
		"max_model_len", layout.Config.MaxModelLen}
	if len(layout.Groups) > 0 {
		attrs = append(attrs, logPools(cfg.Logger, layout)...)
	}
	if draft := layout.Config.Draft; draft.Method != "" {
		attrs = append(attrs, "draft_method", draft.Method, "drafter", draft.Model)
	}
	if layout.Config.Pooling != "" {
		attrs = append(attrs, "pooling", layout.Config.Pooling)
	}
	if cfg.HFOverrides != "" {
		attrs = append(attrs, "hf_overrides", cfg.HFOverrides)
	}
	if dirs.tokenizer != dirs.model {
		attrs = append(attrs, "tokenizer", dirs.tokenizer)
	}
	if cfg.ExpertParallel {
		attrs = append(attrs, "expert_parallel", layout.Config.ExpertParallel)
	}
	cfg.Logger.Info("loaded the model", attrs...)
	return layout, text, nil
}

// maxInFlight decides whether steps overlap. That affects only speed, so an older plugin is no error.
func maxInFlight(cfg Config, p *platform.Plugin) int {
	switch asked, offered := cfg.AsyncScheduling, slices.Contains(p.HostCapabilities(), plugin.Overlap); {
	case offered && (asked == nil || *asked):
		return 2
	case asked != nil && *asked:
		cfg.Logger.Warn("--async-scheduling has no effect: the host API revision in use lacks the capability "+string(plugin.Overlap), "revision", p.Revision())
	}
	return 1
}

// logPools logs what each cache group holds, unless full attention is all there is. It
// returns the attributes that sum them up.
func logPools(log *slog.Logger, layout platform.Layout) (summary []any) {
	mebibytes := func(bytes int64) string { return fmt.Sprintf("%.1fMiB", float64(bytes)/(1<<20)) }
	var total int64
	for _, g := range layout.Groups {
		total += g.Bytes()
		attrs := []any{"kind", g.Kind, "layers", g.Layers, "size", mebibytes(g.Bytes())}
		switch g.Kind {
		case plugin.RecurrentState:
			attrs = append(attrs, "states", g.NumBlocks)
		case plugin.SlidingWindow:
			attrs = append(attrs, "tokens", g.NumBlocks*g.BlockSize, "window", g.Window)
		default:
			attrs = append(attrs, "tokens", g.NumBlocks*g.BlockSize)
		}
		if len(layout.Groups) > 1 || g.Kind != plugin.FullAttention {
			log.Info("made a cache group", attrs...)
		}
	}
	return []any{"kv_tokens", layout.Config.NumBlocks * layout.Config.BlockSize, "kv_size", mebibytes(total)}
}

// loadWeightsAndText has the plugin load the weights while the host reads the tokenizer.
func loadWeightsAndText(ctx context.Context, cfg Config, p *platform.Plugin, wanted plugin.Config, dirs folders, f features) (layout platform.Layout, text *textModel, err error) {
	if err := checkDrafterTokens(cfg, dirs, wanted.Draft.Method); err != nil {
		return layout, nil, err
	}
	setup, err := p.Negotiate(ctx, wanted)
	if err != nil {
		return layout, nil, err
	}
	f.limitContext(cfg, &setup)
	if keys := configjson.NewKeys(dirs.model, cfg.HFOverrides); len(keys) > 0 {
		cfg.Logger.Warn("--hf-overrides has keys that config.json lacks; they count only if the model reads them", "keys", strings.Join(keys, " "))
	}
	for _, change := range setup.Changes {
		level := slog.LevelInfo
		if setup.Surprising(change) {
			level = slog.LevelWarn
		}
		cfg.Logger.Log(ctx, level, "adjusted a setting", "setting", change.Setting, "old", change.Old, "new", change.New, "why", change.Reason)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		layout, err = p.Load(ctx, setup)
		return err
	})
	group.Go(func() (err error) {
		text, err = loadTextModel(dirs, setup.Model.VocabSize, cfg, f)
		return err
	})
	if err := group.Wait(); err != nil {
		return layout, nil, err
	}
	if full := setup.Config.MaxModelLen; layout.Config.MaxModelLen < full {
		cfg.Logger.Warn("shortened the context to the longest that fits in the KV cache", "max_model_len", layout.Config.MaxModelLen,
			"model_allows", full, "raise", platform.PoolFlag(setup.Config))
	}
	return layout, text, nil
}

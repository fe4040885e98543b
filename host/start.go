package host

import (
	"context"
	"fmt"
	"log/slog"

	"golang.org/x/sync/errgroup"

	"github.com/belay-engine/belay/host/internal/hub"
	"github.com/belay-engine/belay/host/internal/platform"
	"github.com/belay-engine/belay/plugin"
)

// startAndFetch starts the plugin while it finds the model, so that a missing
// device does not wait for a download to be reported.
func startAndFetch(ctx context.Context, cfg Config) (p *platform.Plugin, modelDir string, err error) {
	var why string
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		p, why, err = cfg.Plugins.start(ctx, cfg.Device, cfg.Logger)
		return err
	})
	group.Go(func() (err error) {
		modelDir, err = hub.Resolve(ctx, cfg.Model, hub.Options{Revision: cfg.Revision, Progress: cfg.Progress, Logger: cfg.Logger})
		return err
	})
	if err := group.Wait(); err != nil {
		if p != nil {
			_ = p.Close() // The reason for giving up is the better error.
		}
		return nil, "", err
	}
	device := p.Description.Devices[0]
	attrs := []any{"device", p.Description.Name, "why", why, "chip", device.Name, "plugin", p.Candidate.Path, "revision", p.Revision()}
	if device.Simulated {
		attrs = append(attrs, "simulated", true)
	}
	cfg.Logger.Info("chose a device", attrs...)
	return p, modelDir, nil
}

// load has the plugin load the weights while the host reads the tokenizer.
func load(ctx context.Context, cfg Config, p *platform.Plugin, wanted plugin.Config) (layout platform.Layout, text *textModel, err error) {
	setup, err := p.Negotiate(ctx, wanted)
	if err != nil {
		return layout, nil, err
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
		text, err = loadTextModel(wanted.ModelDir, setup.Model.VocabSize, cfg)
		return err
	})
	if err := group.Wait(); err != nil {
		return layout, nil, err
	}
	if full := setup.Config.MaxModelLen; layout.Config.MaxModelLen < full {
		cfg.Logger.Warn("shortened the context to the longest that fits in the KV cache", "max_model_len", layout.Config.MaxModelLen,
			"model_allows", full, "raise", platform.PoolFlag(setup.Config))
	}
	cfg.Logger.Info("loaded the model", "architecture", layout.Model.Architecture, "dtype", layout.Config.DType,
		"max_model_len", layout.Config.MaxModelLen, "kv_tokens", layout.Config.NumBlocks*layout.Config.BlockSize,
		"kv_size", fmt.Sprintf("%.1fMiB", float64(layout.BlockBytes)*float64(layout.Config.NumBlocks)/(1<<20)))
	return layout, text, nil
}

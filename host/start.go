package host

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/belay-engine/belay/host/internal/fingerprint"
	"github.com/belay-engine/belay/host/internal/hub"
	"github.com/belay-engine/belay/host/internal/platform"
	"github.com/belay-engine/belay/host/internal/tokenizer"
	"github.com/belay-engine/belay/plugin"
)

// startAndFetch starts the plugin while it finds the model, so that a missing
// device does not wait for a download to be reported. Weights are downloaded only
// if the rest of the checkpoint gives no reason to refuse it.
func startAndFetch(ctx context.Context, cfg Config, wanted plugin.Config) (p *platform.Plugin, modelDir string, err error) {
	var why string
	started := make(chan struct{})
	precheck := func(ctx context.Context, dir string) error {
		select {
		case <-started:
		case <-ctx.Done():
			return ctx.Err()
		}
		wanted.ModelDir = dir
		if err := p.Precheck(ctx, wanted); err != nil {
			return err
		}
		_, err := tokenizer.Load(dir)
		return err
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
		dir, err := hub.Resolve(ctx, cfg.Model, hub.Options{Revision: cfg.Revision, Progress: cfg.Progress, Logger: cfg.Logger, BeforeWeights: precheck})
		if err == nil {
			// A link to the folder may point at another model by the time of a restart.
			modelDir, err = filepath.EvalSymlinks(dir)
		}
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

// load loads the model, and records its files for a restart to compare.
func load(ctx context.Context, cfg Config, p *platform.Plugin, wanted plugin.Config) (layout platform.Layout, text *textModel, err error) {
	checkpoint, err := fingerprint.Take(ctx, wanted.ModelDir)
	if err != nil {
		return layout, nil, err
	}
	if err := checkpoint.Guard(ctx, func() (err error) {
		layout, text, err = loadWeightsAndText(ctx, cfg, p, wanted)
		return err
	}); err != nil {
		return layout, nil, err
	}
	layout.Checkpoint = checkpoint
	cfg.Logger.Info("loaded the model", "architecture", layout.Model.Architecture, "dtype", layout.Config.DType,
		"max_model_len", layout.Config.MaxModelLen, "kv_tokens", layout.Config.NumBlocks*layout.Config.BlockSize,
		"kv_size", fmt.Sprintf("%.1fMiB", float64(layout.BlockBytes)*float64(layout.Config.NumBlocks)/(1<<20)))
	return layout, text, nil
}

// loadWeightsAndText has the plugin load the weights while the host reads the tokenizer.
func loadWeightsAndText(ctx context.Context, cfg Config, p *platform.Plugin, wanted plugin.Config) (layout platform.Layout, text *textModel, err error) {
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
	return layout, text, nil
}

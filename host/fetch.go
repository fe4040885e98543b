package host

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"

	"github.com/belay-engine/belay/host/internal/hub"
)

// folders says where a model's files are. The two are the same, unless the
// tokenizer and the chat template come from elsewhere.
type folders struct {
	model, tokenizer string
}

// fetch finds the model and its tokenizer, and downloads what is missing. It calls
// precheck before it downloads any weights.
func fetch(ctx context.Context, cfg Config, precheck func(context.Context, folders) error) (dirs folders, err error) {
	options := hub.Options{Revision: cfg.Revision, Progress: cfg.Progress, Logger: cfg.Logger}
	name, revision := cmp.Or(cfg.Tokenizer, cfg.Model), cmp.Or(cfg.TokenizerRevision, cfg.Revision)
	if name != cfg.Model || revision != cfg.Revision {
		forTokenizer := options
		forTokenizer.Revision, forTokenizer.Part = revision, hub.TokenizerOnly
		if dirs.tokenizer, err = resolve(ctx, name, forTokenizer); err != nil {
			return folders{}, explainTokenizer(cfg, err)
		}
		options.Part = hub.ModelOnly
	}
	options.BeforeWeights = func(ctx context.Context, dir string) error {
		return precheck(ctx, folders{dir, cmp.Or(dirs.tokenizer, dir)})
	}
	dirs.model, err = resolve(ctx, cfg.Model, options)
	dirs.tokenizer = cmp.Or(dirs.tokenizer, dirs.model)
	return dirs, err
}

func resolve(ctx context.Context, name string, options hub.Options) (string, error) {
	dir, err := hub.Resolve(ctx, name, options)
	if err != nil {
		return "", err
	}
	// A link to the folder may point at another model by the time of a restart.
	return filepath.EvalSymlinks(dir)
}

func explainTokenizer(cfg Config, err error) error {
	switch {
	case cfg.Tokenizer == "":
		return fmt.Errorf("--tokenizer-revision: %w", err)
	case cfg.TokenizerRevision == "" && cfg.Revision != "":
		return fmt.Errorf("--tokenizer, which takes --revision unless there is a --tokenizer-revision: %w", err)
	}
	return fmt.Errorf("--tokenizer: %w", err)
}

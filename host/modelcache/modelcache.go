// Package modelcache lists, fills and prunes the caches of Hugging Face and
// ModelScope, which an engine shares with those hubs' own clients.
package modelcache

import (
	"context"
	"io"
	"log/slog"

	"github.com/belay-engine/belay/host/internal/hub"
)

// Hub is "huggingface" or "modelscope". If it is empty, VLLM_USE_MODELSCOPE decides.
type Hub = hub.Hub

// Model is a model's folder in a cache.
type Model = hub.Cached

// PullOptions adjusts [Pull]. The zero value is ready to use.
type PullOptions struct {
	Hub Hub
	// Revision is a branch, tag or commit. The default is the hub's main branch.
	Revision string
	// Progress gets bars if it is a terminal, and plain lines otherwise. It may be nil.
	Progress io.Writer
	// Logger hears of retries and waits. It may be nil.
	Logger *slog.Logger
}

// List returns the models in both hubs' caches, by name.
func List() ([]Model, error) { return hub.List(nil) }

// Pull downloads the files that an engine needs of a model, and returns their folder. For
// a name such as owner/model:Q4_K_M, it returns the GGUF file.
func Pull(ctx context.Context, name string, opts PullOptions) (string, error) {
	return hub.Pull(ctx, name, hub.Options{Hub: opts.Hub, Revision: opts.Revision, Progress: opts.Progress, Logger: opts.Logger})
}

// Remove deletes every revision of a model from one hub's cache, and returns
// what it deleted. It refuses a model that is being downloaded.
func Remove(name string, from Hub) ([]Model, error) { return hub.Remove(name, hub.Options{Hub: from}) }

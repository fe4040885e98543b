// Package hub turns a model argument, a folder or the name of a repository on
// Hugging Face or ModelScope, into a folder or a GGUF file on disk. Downloads go to the hub's
// standard cache, which its Python client can share.
package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/belay-engine/belay/internal/gguf"
)

// ErrUnavailable is wrapped by Resolve when the hub cannot be reached, or
// answers 429 or 5xx, and the cache cannot serve the model.
var ErrUnavailable = errors.New("the model hub is unavailable")

// Hub names a model hub.
type Hub string

// The hubs that Belay downloads from.
const (
	HuggingFace Hub = "huggingface"
	ModelScope  Hub = "modelscope"
)

// Options adjusts Resolve. The zero value is ready to use.
type Options struct {
	// Hub is where a name is looked up. By default VLLM_USE_MODELSCOPE decides.
	Hub Hub
	// Revision is a branch, tag or commit hash. The default is "main", and
	// "master" on ModelScope.
	Revision string
	// Part says what is wanted. The default is a model with its tokenizer.
	Part Part
	// Getenv reads the hubs' settings. Nil means os.Getenv.
	Getenv func(string) string
	// Progress gets bars if it is a terminal, and a few plain lines otherwise.
	// Nil means no progress output.
	Progress io.Writer
	// Logger hears of retries and of falling back to the cache. Nil means none.
	Logger *slog.Logger
	// BeforeWeights, if not nil, is called before weights are downloaded, with
	// the folder that holds the model's other files. An error ends the download.
	BeforeWeights func(ctx context.Context, dir string) error
	// BeforeGGUF is the same for a GGUF file, of which only the header has been read.
	BeforeGGUF func(ctx context.Context, header *gguf.File) error
}

var (
	repoPattern     = regexp.MustCompile(`^(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?$`)
	revisionPattern = regexp.MustCompile(`^\w[\w.+-]*(/\w[\w.+-]*)*$`)
)

// Resolve returns the absolute path of the folder that holds model. An existing
// folder is returned as it is. Anything else is a repository name, whose
// configuration, tokenizer, chat template and safetensors weights are
// downloaded, as far as opts.Part wants them, unless they are cached. Processes
// may resolve one model at once.
//
// For a GGUF model the path is that of its file, or of its first part. A repository or a
// folder with several needs a choice after a colon, as in owner/model:Q4_K_M.
func Resolve(ctx context.Context, model string, opts Options) (dir string, err error) {
	return resolve(ctx, model, opts, defaultTiming())
}

func resolve(ctx context.Context, model string, opts Options, timing timing) (string, error) {
	info, err := os.Stat(model)
	name, choice := splitChoice(model)
	noun := opts.Part.noun()
	switch {
	case err == nil && opts.Part == Adapter:
		return filepath.Abs(model)
	case err == nil && !info.IsDir():
		return resolveFile(model, opts.Part)
	case err == nil && opts.Part == TokenizerOnly:
		return filepath.Abs(model) // Any folder will do, whatever weights it holds.
	case err == nil:
		return resolveFolder(model)
	case errors.Is(err, fs.ErrPermission):
		return "", fmt.Errorf("cannot open the %s folder: %w", noun, err)
	case choice != "" && exists(name):
		return resolveChoice(name, filesUnder(name), choice)
	case choice == "" && isGGUF(model):
		return "", fmt.Errorf("GGUF file %q does not exist; give an existing file or a hub name such as owner/model:Q4_K_M", model)
	case looksLikePath(name):
		return "", fmt.Errorf("%s folder %q does not exist; give an existing folder or a hub name such as owner/model", noun, name)
	case !validRepoName(name):
		return "", fmt.Errorf("%s %q is neither a folder nor a hub name; a name looks like owner/model, in letters, digits, '-', '_' and '.'", noun, model)
	}

	repo, err := newRepository(name, choice, opts, timing)
	if err != nil {
		return "", err
	}
	return repo.resolve(ctx)
}

// Pull is like Resolve, but takes only a repository's name, and fails where
// Resolve would make do with a cached model that it cannot update.
func Pull(ctx context.Context, name string, opts Options) (dir string, err error) {
	name, choice := splitChoice(name)
	if !validRepoName(name) {
		return "", fmt.Errorf("%q is not a hub name; a name looks like owner/model, in letters, digits, '-', '_' and '.'", name)
	}
	repo, err := newRepository(name, choice, opts, defaultTiming())
	if err != nil {
		return "", err
	}
	repo.mustUpdate = true
	return repo.resolve(ctx)
}

func newRepository(name, choice string, opts Options, timing timing) (*repository, error) {
	env, err := readEnvironment(opts.Hub, opts.Getenv)
	if err != nil {
		return nil, err
	}
	revision := cmp.Or(opts.Revision, env.hub.conventions().branch)
	if !revisionPattern.MatchString(revision) {
		return nil, fmt.Errorf("revision %q is not a branch, tag or commit hash", revision)
	}
	timing.stall = cmp.Or(env.stallTimeout, timing.stall)
	logger := cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	client := newClient(env, name, timing, logger)
	cache := newCache(env.cacheDir, name, opts.Part)
	if choice != "" {
		cache.part, cache.choice = ggufOnly, choice
	}
	return &repository{
		name:          name,
		revision:      revision,
		env:           env,
		beforeWeights: opts.BeforeWeights,
		beforeGGUF:    opts.BeforeGGUF,
		cache:         cache,
		client:        client,
		remote:        client,
		progress:      opts.Progress,
		logger:        logger,
	}, nil
}

func looksLikePath(model string) bool {
	return strings.IndexAny(model, "/.~") == 0 || strings.HasSuffix(model, "/") ||
		strings.Count(model, "/") > 1 && !strings.Contains(model, "://")
}

// validRepoName follows the hub's rules; "--" is the cache's own separator.
func validRepoName(name string) bool {
	return repoPattern.MatchString(name) && !strings.Contains(name, "--") && !strings.Contains(name, "..")
}

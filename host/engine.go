// Package host is Belay's Go API. An [Engine] turns prompts into text or vectors on a
// platform plugin, which it runs as a separate process and restarts if it dies.
package host

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/belay-engine/belay/host/internal/platform"
	"github.com/belay-engine/belay/host/internal/profile"
	"github.com/belay-engine/belay/plugin"
)

// Engine serves one model. It is safe for concurrent use, and batches the
// requests of all its callers.
type Engine struct {
	cfg   Config
	info  Info
	text  *textModel
	inbox *inbox
	stats *statsBoard
	seeds *seedSource

	features features
	adapters adapterRegistry
	// profiler is nil if there is none.
	profiler *profile.Profiler
	// changingSleep is held throughout a Sleep or a WakeUp.
	changingSleep *semaphore.Weighted
	// cacheResets is part of every cache salt.
	cacheResets atomic.Uint64

	stop context.CancelCauseFunc
	done chan struct{}
	// err and closeErr are set before done is closed.
	err, closeErr error
	closeOnce     sync.Once
}

// Info describes a running engine.
type Info struct {
	// Platform is the plugin's account of itself.
	Platform plugin.Description
	// Revision is the host API revision in use.
	Revision int
	// MaxInFlight is the most steps that the plugin is given at once: 2 with overlap, or else 1.
	MaxInFlight int
	// Model describes the checkpoint.
	Model plugin.Model
	// Config holds the settings in force, with the KV pool's size in NumBlocks. Of
	// several pools, that is the one for full attention, or else for a window.
	Config plugin.Config
	// Groups describes the cache groups, and GroupBlocks holds the size of each one's pool.
	Groups      []plugin.CacheGroup
	GroupBlocks []int
	// TokenizerDir is the folder or GGUF file of the tokenizer and the chat template. It is
	// the model's, unless [Config.Tokenizer] or [Config.TokenizerRevision] names another.
	TokenizerDir string
	// MaxImages is the most images in a prompt. It is zero if the engine takes none.
	MaxImages int
}

// New starts a plugin, downloads the model if need be, and loads it. ctx bounds
// only that: the engine runs until Close.
func New(ctx context.Context, cfg Config) (*Engine, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	wanted, err := cfg.forPlugin()
	if err != nil {
		return nil, err
	}
	profiler, err := newProfiler(cfg)
	if err != nil {
		return nil, err
	}
	p, dirs, err := startAndFetch(ctx, cfg, wanted)
	if err != nil {
		return nil, err
	}
	e, layout, err := newEngine(ctx, cfg, p, wanted, dirs)
	if err != nil {
		_ = p.Close() // The reason for giving up is the better error.
		return nil, err
	}
	runCtx, stop := context.WithCancelCause(context.Background())
	e.stop, e.profiler = stop, profiler
	go layout.Checkpoint.HashLargeFiles(runCtx)
	l := newLoop(e, p, layout)
	go func() {
		defer close(e.done)
		e.err, e.closeErr = l.run(runCtx), l.supervisor.close()
		_, _ = e.StopProfile() // It logs a failure to write.
	}()
	for _, a := range cfg.Adapters {
		if err := e.LoadAdapter(ctx, a); err != nil {
			_ = e.Close() // The reason for giving up is the better error.
			return nil, fmt.Errorf("--lora-modules: %s", err.Error())
		}
	}
	return e, nil
}

// newEngine loads the model, and returns an engine whose loop has yet to start.
func newEngine(ctx context.Context, cfg Config, p *platform.Plugin, wanted plugin.Config, dirs folders) (*Engine, platform.Layout, error) {
	f, wanted, err := readFeatures(cfg, dirs, p.Description, wanted)
	if err != nil {
		return nil, platform.Layout{}, err
	}
	layout, text, err := load(ctx, cfg, p, wanted, dirs, f)
	if err != nil {
		return nil, layout, err
	}

	e := &Engine{
		cfg:      cfg,
		info:     Info{Platform: p.Description, Revision: p.Revision(), Model: layout.Model, Config: layout.Config, TokenizerDir: dirs.tokenizer},
		text:     text,
		features: f,
		inbox:    newInbox(layout.Config.MaxNumSeqs, cfg.MaxWaiting),
		seeds:    newSeedSource(cfg.Seed),
		stats:    newStatsBoard(p.PID(), layout.Config.NumSpeculativeTokens),
		done:     make(chan struct{}),

		changingSleep: semaphore.NewWeighted(1),
	}
	e.info.MaxInFlight = maxInFlight(cfg, p)
	for _, g := range layout.Groups {
		e.info.Groups, e.info.GroupBlocks = append(e.info.Groups, g.CacheGroup), append(e.info.GroupBlocks, g.NumBlocks)
	}
	return e, layout, cmp.Or(e.checkDefaults(), e.resolveLabels(), e.checkPoolTemplate(ctx), e.settleVision())
}

// Info describes the engine.
func (e *Engine) Info() Info { return e.info }

// ResetPrefixCache keeps later calls from finding what earlier ones computed. It never waits, and
// disturbs no running request. The old blocks are reused as any free ones are.
func (e *Engine) ResetPrefixCache() { e.cacheResets.Add(1) }

// Done returns a channel that is closed when the engine has stopped, whether
// by Close or because it failed.
func (e *Engine) Done() <-chan struct{} { return e.done }

// Err returns nil while the engine works, a restart of its plugin included.
// After that it returns [ErrClosed] or an error that wraps [ErrEngineFailed].
// It never waits.
func (e *Engine) Err() error {
	select {
	case <-e.done:
		return e.err
	default:
		return nil
	}
}

// Close ends every unfinished request with [ErrClosed], and stops the plugin.
func (e *Engine) Close() (err error) {
	e.stop(ErrClosed)
	<-e.done
	e.closeOnce.Do(func() { err = e.closeErr })
	return err
}

//go:build linux && cgo

package ascend

import (
	"fmt"
	"log/slog"
	"slices"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker"
)

// graphBackend is what the graph runner needs of the backend of each cache group.
type graphBackend interface {
	attention.Group

	// maxBatch returns the most requests that the group's cache can hold at once.
	maxBatch() int

	// hasRoom reports whether a DecodeOnly step can take so many padding requests. The
	// step may be another group's, so only its counts and lengths apply.
	hasRoom(step *attention.CommonMetadata, padding int) bool

	// planLongest gives every request of the DecodeOnly step that was planned last the
	// longest context. That step is only measured, and need not fit the cache.
	planLongest()
}

// graphRunner replays a captured graph for each DecodeOnly step, padded to the
// next size that has one, and runs all other steps eagerly. A one-token prompt
// or last chunk is a decode like any other: attention always reads the cache.
type graphRunner struct {
	dev      *dev
	backends []graphBackend
	// graphs has an entry for each of sizes, or none if capturing failed.
	sizes  []int
	graphs []*cann.Graph

	// warming, if set, enqueues the warm-up's steps in place of Forward.
	warming func(eager func())
	// chosen is the graph for the step that was last padded, or nil.
	chosen             *cann.Graph
	replays, fallbacks uint64
}

// newGraphRunner returns nil if graphs are off. The worker then sends only the
// tokens that need logits through the last MLP.
func newGraphRunner(d *dev, groups []attention.Group, _ plugin.Config) (worker.Executor, error) {
	if d.graphSizes == nil {
		return nil, nil
	}
	g := &graphRunner{dev: d}
	for _, group := range groups {
		g.backends = append(g.backends, group.(graphBackend))
	}
	return g, nil
}

// dummyStep runs a decode step of size padding requests, which forward enqueues.
type dummyStep func(size int, forward func(eager func())) error

func (g *graphRunner) WarmUp(dummy func(numReqs int) error) error {
	g.sizes = g.dev.graphSizes
	for _, b := range g.backends {
		g.sizes = usableSizes(g.sizes, b.maxBatch())
	}
	run := func(size int, forward func(func())) error {
		g.warming, g.dev.warming = forward, true
		defer func() { g.warming, g.dev.warming = nil, false }()
		return dummy(size)
	}
	if err := g.prepareCaptures(run); err != nil {
		return err
	}
	err := g.captureAll(run)
	log := slog.Default()
	if g.dev.place.Rank > 0 {
		log = slog.New(slog.DiscardHandler) // The first rank speaks for all.
	}
	switch {
	case err == nil:
		log.Info("captured decode graphs", "batch_sizes", fmt.Sprint(g.sizes))
	case cann.HasCode(err, cann.Unsupported):
		log.Warn("this driver cannot capture or update graphs, so every step runs eagerly", "reason", err)
		g.graphs = nil
	case cann.HasCode(err, cann.OutOfStreams):
		return plugin.Refuse("%d graphs are needed, but the device's free streams hold %d; list fewer %s in --compilation-config, "+
			"lower --max-num-seqs, or use --enforce-eager (%w)", len(g.sizes), len(g.graphs), sizesKey, err)
	default:
		return fmt.Errorf("capturing graphs, which --enforce-eager turns off: %w", err)
	}
	return nil
}

// usableSizes ends the list at the largest batch.
func usableSizes(sizes []int, maxBatch int) []int {
	if i, _ := slices.BinarySearch(sizes, maxBatch); i < len(sizes) {
		return append(sizes[:i:i], maxBatch)
	}
	return sizes
}

// prepareCaptures does for each size what must not happen in a capture. A graph keeps
// its workspace's address, so that reaches its full size. And CANN loads a kernel,
// or sets up a large collective, at its first use, so the step runs once eagerly.
func (g *graphRunner) prepareCaptures(run dummyStep) error {
	for _, size := range g.sizes {
		if err := run(size, g.measure); err != nil {
			return err
		}
		if err := run(size, func(eager func()) { eager() }); err != nil {
			return err
		}
	}
	return nil
}

func (g *graphRunner) captureAll(run dummyStep) error {
	for _, size := range g.sizes {
		var graph *cann.Graph
		if err := run(size, func(eager func()) { graph = g.dev.stream.Capture(eager) }); err != nil {
			return err
		}
		g.graphs = append(g.graphs, graph)
	}
	// Only an update shows whether the driver can make one.
	return run(g.sizes[0], func(func()) { g.dev.stream.Replay(g.graphs[0]) })
}

// measure sizes the workspace for a step whose requests all have the longest context.
func (g *graphRunner) measure(eager func()) {
	for _, b := range g.backends {
		b.planLongest()
	}
	g.dev.stream.Measure(eager)
}

func (g *graphRunner) Pad(step *attention.CommonMetadata) int {
	g.chosen = nil
	if step.State != attention.DecodeOnly {
		return step.NumActualReqs
	}
	i, _ := slices.BinarySearch(g.sizes, step.NumActualReqs)
	if i >= len(g.graphs) || !g.hasRoom(step, g.sizes[i]-step.NumActualReqs) {
		g.fallbacks++
		return step.NumActualReqs
	}
	g.chosen = g.graphs[i]
	return g.sizes[i]
}

func (g *graphRunner) hasRoom(step *attention.CommonMetadata, padding int) bool {
	return !slices.ContainsFunc(g.backends, func(b graphBackend) bool { return !b.hasRoom(step, padding) })
}

func (g *graphRunner) Forward(_ *attention.CommonMetadata, _ attention.Metadata, eager func()) {
	switch {
	case g.warming != nil:
		g.warming(eager)
	case g.chosen != nil:
		g.dev.stream.Replay(g.chosen)
		g.replays++
	default:
		eager()
	}
}

func (g *graphRunner) Counters(dst []plugin.Counter) []plugin.Counter {
	dst = append(dst,
		plugin.Counter{Name: "graph_replays", Delta: g.replays}, plugin.Counter{Name: "graph_fallbacks", Delta: g.fallbacks})
	g.replays, g.fallbacks = 0, 0
	return dst
}

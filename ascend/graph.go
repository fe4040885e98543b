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

// graphRunner replays a captured graph for each DecodeOnly step, padded to the
// next size that has one, and runs all other steps eagerly. A one-token prompt
// or last chunk is a decode like any other: attention always reads the cache.
type graphRunner struct {
	stream  *cann.Stream
	backend *backend
	// graphs has an entry for each of sizes, or none if capturing failed.
	sizes  []int
	graphs []*cann.Graph

	// warming, if set, enqueues the warm-up's steps in place of Forward.
	warming func(m *metadata, eager func())
	// chosen is the graph for the step that was last padded, or nil.
	chosen             *cann.Graph
	replays, fallbacks uint64
}

// newGraphRunner returns nil if graphs are off. The worker then sends only the
// tokens that need logits through the last MLP.
func newGraphRunner(d *dev, b attention.Backend, _ plugin.Config) (worker.Executor, error) {
	if b.(*backend).graphSizes == nil {
		return nil, nil
	}
	return &graphRunner{stream: d.stream, backend: b.(*backend)}, nil
}

// dummyStep runs a decode step of size padding requests, which forward enqueues.
type dummyStep func(size int, forward func(m *metadata, eager func())) error

func (g *graphRunner) WarmUp(dummy func(numReqs int) error) error {
	g.sizes = usableSizes(g.backend.graphSizes, g.backend.numBlocks)
	run := func(size int, forward func(*metadata, func())) error {
		g.warming = forward
		defer func() { g.warming = nil }()
		return dummy(size)
	}
	if err := g.prepareCaptures(run); err != nil {
		return err
	}
	err := g.captureAll(run)
	log := slog.Default()
	if g.backend.dev.place.Rank > 0 {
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

// usableSizes ends the list at numBlocks. Each request writes to a block of its own,
// so no batch is larger.
func usableSizes(sizes []int, numBlocks int) []int {
	if i, _ := slices.BinarySearch(sizes, numBlocks); i < len(sizes) {
		return append(sizes[:i:i], numBlocks)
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
		if err := run(size, func(_ *metadata, eager func()) { eager() }); err != nil {
			return err
		}
	}
	return nil
}

func (g *graphRunner) captureAll(run dummyStep) error {
	for _, size := range g.sizes {
		var graph *cann.Graph
		if err := run(size, func(_ *metadata, eager func()) { graph = g.stream.Capture(eager) }); err != nil {
			return err
		}
		g.graphs = append(g.graphs, graph)
	}
	// Only an update shows whether the driver can make one.
	return run(g.sizes[0], func(*metadata, func()) { g.stream.Replay(g.graphs[0]) })
}

// measure sizes the workspace for a step whose requests all have the longest context.
func (g *graphRunner) measure(m *metadata, eager func()) {
	m.measured = true
	for i := range m.kvLens {
		m.kvLens[i] = int64(g.backend.spec.MaxModelLen)
	}
	g.stream.Measure(eager)
}

func (g *graphRunner) Pad(step *attention.CommonMetadata) int {
	g.chosen = nil
	if step.State != attention.DecodeOnly {
		return step.NumActualReqs
	}
	i, _ := slices.BinarySearch(g.sizes, step.NumActualReqs)
	if i >= len(g.graphs) || !g.backend.hasRoom(step, g.sizes[i]-step.NumActualReqs) {
		g.fallbacks++
		return step.NumActualReqs
	}
	g.chosen = g.graphs[i]
	return g.sizes[i]
}

func (g *graphRunner) Forward(_ *attention.CommonMetadata, plan attention.Metadata, eager func()) {
	switch {
	case g.warming != nil:
		g.warming(plan.(*metadata), eager)
	case g.chosen != nil:
		g.stream.Replay(g.chosen)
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

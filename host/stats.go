package host

import (
	"maps"
	"slices"
	"sync"

	"github.com/belay-engine/belay/host/internal/scheduler"
	"github.com/belay-engine/belay/plugin"
)

// Stats is an engine's present load, and its totals since it started.
type Stats struct {
	// Running counts the samples that hold KV blocks, Waiting the other
	// unfinished ones.
	Running, Waiting int
	// KVUsage is the share of the KV pool that running samples hold. With several cache
	// groups it is that of the fullest.
	KVUsage float64

	// PromptTokens counts the prompt tokens of samples that have produced
	// output, and OutputTokens that output.
	PromptTokens, OutputTokens uint64
	// PrefixQueries counts the prompt tokens looked up in the prefix cache,
	// and PrefixHits those found.
	PrefixQueries, PrefixHits uint64
	// Preemptions counts the times that a sample had to give up its blocks.
	Preemptions uint64
	// Drafts counts the times that a sample had drafts verified, and DraftTokens
	// their tokens. AcceptedDrafts counts the accepted ones, by place in the draft.
	Drafts, DraftTokens uint64
	AcceptedDrafts      []uint64
	// Steps counts the steps by attention state.
	Steps map[string]uint64
	// Counters holds the platform's own totals.
	Counters map[string]uint64

	// PluginPID is the id of the plugin's latest process, and PluginRestarts
	// counts those that were lost.
	PluginPID      int
	PluginRestarts uint64
}

// Stats returns the present figures. It never waits for a step.
func (e *Engine) Stats() Stats {
	b := e.stats
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.totals
	s.Steps, s.Counters, s.AcceptedDrafts = maps.Clone(s.Steps), maps.Clone(s.Counters), slices.Clone(s.AcceptedDrafts)
	s.PrefixQueries, s.PrefixHits, s.Preemptions = b.load.PrefixQueries, b.load.PrefixHits, b.load.Preemptions
	s.Running, s.Waiting = b.load.Running, max(0, e.inbox.openSamples()-b.load.Running)
	s.KVUsage = b.load.KVUsage
	return s
}

// statsBoard is where the engine's loop posts its figures for other goroutines.
type statsBoard struct {
	mu     sync.Mutex
	load   scheduler.Stats
	totals Stats
}

func newStatsBoard(pid, maxDrafts int) *statsBoard {
	return &statsBoard{totals: Stats{
		AcceptedDrafts: make([]uint64, maxDrafts), Steps: map[string]uint64{}, Counters: map[string]uint64{}, PluginPID: pid,
	}}
}

func (b *statsBoard) setLoad(load scheduler.Stats) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.load = load
}

func (b *statsBoard) countStep(out *plugin.Output, progress []scheduler.Progress) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.totals.Steps[out.AttentionState]++
	for _, counter := range out.Counters {
		b.totals.Counters[counter.Name] += counter.Delta
	}
	for _, p := range progress {
		b.totals.Drafts += uint64(min(p.Drafted, 1))
		b.totals.DraftTokens += uint64(p.Drafted)
		for place := range p.Accepted {
			b.totals.AcceptedDrafts[place]++
		}
	}
}

func (b *statsBoard) countOutput(s *sample, out Output) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(out.Tokens) > 0 && len(out.Tokens) == s.generated || out.vector != nil {
		b.totals.PromptTokens += uint64(len(out.PromptTokens))
	}
	b.totals.OutputTokens += uint64(len(out.Tokens))
}

func (b *statsBoard) setPID(pid int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.totals.PluginPID = pid
}

func (b *statsBoard) countRestart(pid int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.totals.PluginPID = pid
	b.totals.PluginRestarts++
}

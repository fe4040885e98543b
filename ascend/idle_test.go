//go:build linux && cgo

package ascend_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/ascend"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

const (
	idleRows  = 64
	idleSteps = 200
	// idleMargin is the steps left out at each end of a run, where requests join and leave.
	idleMargin  = 10
	replayDelay = 10 * time.Millisecond
)

// BenchmarkIdleTime measures how long the stand-in waits for each decode step of 64 requests,
// through the engine and a plugin process. The revisions take turns. It says nothing about an NPU.
func BenchmarkIdleTime(b *testing.B) {
	for _, c := range []struct {
		name   string
		params host.Params
	}{
		{"greedy", host.Params{Temperature: new(0.0)}},
		{"top-p", host.Params{Temperature: new(0.7), TopP: new(0.9)}},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.Setenv("BELAY_SIM_NO_MATH", "1")
			b.Setenv("BELAY_SIM_REPLAY_US", fmt.Sprint(replayDelay.Microseconds()))
			cfg := host.Config{
				Model: ascend.WithLayers(b, fixture.Load(b, "qwen3"), 36), MaxNumSeqs: idleRows, NumBlocks: 4 * idleRows,
				CompilationConfig: `{"cudagraph_capture_sizes": []}`,
			}
			work := requests(idleRows, idleSteps+2*idleMargin, nil)
			for i := range work {
				work[i].Params.Temperature, work[i].Params.TopP = c.params.Temperature, c.params.TopP
			}
			gaps := map[int][]time.Duration{}
			for b.Loop() {
				for _, revision := range []int{3, 4} {
					cfg.Plugins.Revision = revision
					gaps[revision] = append(gaps[revision], idleGaps(b, cfg, work)...)
				}
			}
			for revision, all := range gaps {
				var sum time.Duration
				for _, gap := range all {
					sum += gap
				}
				slices.Sort(all)
				b.ReportMetric(100*sum.Seconds()/(replayDelay.Seconds()*float64(len(all))), fmt.Sprintf("rev%d-idle-%%", revision))
				b.ReportMetric(float64(all[len(all)/2].Microseconds()), fmt.Sprintf("rev%d-median-µs", revision))
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

// idleGaps returns the idle time that goes with each steady step of one run.
func idleGaps(b *testing.B, cfg host.Config, work []host.Request) (gaps []time.Duration) {
	path := filepath.Join(b.TempDir(), "idle")
	b.Setenv("BELAY_SIM_IDLE_LOG", path)
	_, stats := generate(b, cfg, work)
	require.Zero(b, stats.Counters["graph_fallbacks"])
	log, err := os.ReadFile(path)
	require.NoError(b, err)
	for line := range bytes.Lines(log) {
		var gap time.Duration
		_, err := fmt.Sscanf(string(line), "0 %d", &gap)
		require.NoError(b, err)
		gaps = append(gaps, gap)
	}
	require.GreaterOrEqual(b, len(gaps), idleSteps+idleMargin)
	return gaps[idleMargin:][:idleSteps]
}
